"""Runs a function of tensors as one graph: records it, compiles the recording in a child, and caches the result."""
