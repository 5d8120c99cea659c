"""The fusion planner, and the loop-level description of its regions."""
