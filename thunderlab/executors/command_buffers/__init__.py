"""Runs of small CPU kernels as one C call each. See docs/fusion.md."""
