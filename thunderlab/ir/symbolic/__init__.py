"""Dynamic shapes: symbolic expressions, the shape environment, and their values in a call."""
