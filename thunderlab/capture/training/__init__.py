"""Backward passes and optimizers inside a captured call."""
