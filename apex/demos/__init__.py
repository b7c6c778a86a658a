"""Demonstrations and interventions: recording play, reading it, and turning it into items."""
