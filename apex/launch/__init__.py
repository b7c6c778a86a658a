"""From settings to running objects and processes."""
