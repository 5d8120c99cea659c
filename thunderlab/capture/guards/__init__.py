"""Guards: what a compilation has read from outside, and the prologue that checks it."""
