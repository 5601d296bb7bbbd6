"""Read WhatsApp's and Telegram's chat exports as conversations."""
