"""The kernel's link to the viewer."""
