"""How release 67afed9 read chats, faults included, for the runs and feed states that it began. Do not mend it."""
