"""What `c` and `triton` share in updating inputs in place. See docs/optimizers.md."""
