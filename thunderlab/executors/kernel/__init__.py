"""What all back ends share once they have code for a region. See "The first run" in docs/fusion.md.

`launcher` writes the Python that calls a kernel, and `reference` runs its region in torch.
`validation` compares the two on the first run, and `autotune` keeps the choices made by timing.
"""
