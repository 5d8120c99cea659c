"""A report as a file, a figure or text, and back."""
