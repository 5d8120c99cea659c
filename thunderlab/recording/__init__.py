"""Records a run as it happens: its steps, their phases and calls, and the first NaN."""
