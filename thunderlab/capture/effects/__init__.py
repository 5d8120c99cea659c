"""Side effects: undone after capture, and replayed by the epilogue."""
