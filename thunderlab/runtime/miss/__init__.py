"""The parts of the miss path: why the guards missed, whether to compile, and the first call."""
