"""Connections to Redis, errors, Lua scripts and local servers."""
