"""Turn conversations, from records and from chat exports, into documents with a loss mask.

`builder` holds `chats`, and `kinds` recognizes chats that a feed is given directly. `records` takes records out of
tables and files, and `layouts` makes a conversation of each, with `roles`, `turns`, `parts`, `calls` and `fields`.
`exports` reads WhatsApp and Telegram. `rows` renders the conversations in the chat template, and tokenizes them.
"""
