"""Gradient descent on any agent's loss, on one device or several."""
