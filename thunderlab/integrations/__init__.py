"""Other libraries, plugged into the core: `generate`, optimizers and Dynamo."""
