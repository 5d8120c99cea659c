"""Capture rules for `torch.distributed` and its wrappers."""
