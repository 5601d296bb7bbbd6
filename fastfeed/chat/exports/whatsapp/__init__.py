"""WhatsApp's exports, from Android and iOS. A line with no header goes on with the message before it.

    25/12/24, 18:05 - A: ciao
    [12/25/24, 6:05:09 PM] A: hi

`headers` splits the lines into entries, `dates` gives those their day and `names` their speaker. `pasted` puts back
the entries that are text inside a message, and `placeholders` removes what WhatsApp wrote itself.
"""

from fastfeed.chat.exports.whatsapp.reader import is_export, read

__all__ = ["is_export", "read"]
