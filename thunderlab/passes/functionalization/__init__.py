"""Replaces mutation with new values."""
