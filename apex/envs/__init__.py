"""Gymnasium and ALE behind one small vector interface."""
