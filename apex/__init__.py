"""Ape-X: distributed prioritized experience replay on Redis."""
