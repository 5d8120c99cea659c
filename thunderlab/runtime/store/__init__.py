"""Keeps compiled traces on disk, so that another process skips the passes. See docs/start-up.md.

`fingerprint` digests what the passes are given, and `environment` all else that they read.
`pickling` writes their result, kernels included, and `entries` ties these to the disk cache.
"""
