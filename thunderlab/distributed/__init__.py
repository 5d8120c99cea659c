"""Collectives, DTensor, DDP and FSDP2, plugged into the core."""
