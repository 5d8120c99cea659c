"""The bytecode interpreter, which runs the function on its real objects."""
