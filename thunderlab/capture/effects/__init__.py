"""Side effects: done once during capture, and by the epilogue on later calls."""
