"""`view.tune()`: autotunes the choice of executors, and prices each transform."""
