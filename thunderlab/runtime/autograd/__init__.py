"""Ties compiled programs into torch's autograd engine."""
