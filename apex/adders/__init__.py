"""Turns environment steps into replay items."""
