"""A profile from `torch.profiler`, whose files Kineto writes, as a run that has no traces."""
