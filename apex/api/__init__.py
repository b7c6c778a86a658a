"""The commands `apex train` and `apex eval`, as Python calls."""
