"""Scenarios: `reader.py` reads one, and `plan.py` draws from it all that a run leaves to chance."""
