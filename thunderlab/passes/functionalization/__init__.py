"""Functionalization: replaces mutation with new values."""
