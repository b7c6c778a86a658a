"""`apex actor`: steps environments, and writes items into the replay. Start at `loop`."""
