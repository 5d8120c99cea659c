"""What calls into C and into libraries do, where they are not simply interpreted."""
