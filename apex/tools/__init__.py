"""Jobs that run once: checking an environment, comparing runs, importing data, and using a trained policy."""
