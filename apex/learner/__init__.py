"""`apex learner`: samples, updates, and publishes weights. Start at `loop`."""
