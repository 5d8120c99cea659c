"""Profiles a compiled call on example inputs: time, memory and numerics."""
