"""A recorded run in the report: its figures, its first NaN, and its comparison with another."""
