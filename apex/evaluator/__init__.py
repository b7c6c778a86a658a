"""`apex eval`: scores a checkpoint, or a live run's weights."""
