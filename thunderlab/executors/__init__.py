"""The executors (back ends), which turn nodes into kernels. docs/fusion.md maps the folders."""
