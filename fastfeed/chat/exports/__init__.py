"""Read WhatsApp's and Telegram's chat exports as conversations."""

from fastfeed.chat.exports.old_signatures import conversations, in_folder, is_export, read  # noqa: F401  # MOVED
from fastfeed.chat.exports.sessions import Chat  # noqa: F401  # MOVED
