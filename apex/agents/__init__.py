"""Networks, losses, policies and trainers. Nothing here does I/O."""
