"""What all processes share: connecting, signals, background threads, waiting, timing and fetching weights."""
