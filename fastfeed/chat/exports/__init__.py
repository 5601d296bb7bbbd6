"""WhatsApp's and Telegram's exports, as conversations.

`files` finds them and `apps` tells whose they are. `whatsapp/` and `telegram` read their messages, and count the rest
under one of the `reasons`. `speakers` tells who is who, and `sessions` makes the conversations.
"""

from fastfeed.chat.exports.files import in_folder, is_export, read
from fastfeed.chat.exports.messages import Chat
from fastfeed.chat.exports.sessions import conversations

__all__ = ["Chat", "conversations", "in_folder", "is_export", "read"]
