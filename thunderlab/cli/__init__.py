"""The command line: `thunderlab run`, `view` and `compare`."""
