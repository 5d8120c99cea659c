"""The part of the `c` executor that updates inputs in place. See docs/optimizers.md."""
