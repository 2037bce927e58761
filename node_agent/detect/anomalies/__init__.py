"""Anomaly detectors. They take rows of numbers and do no I/O. The agent and `fogorch replay` share them."""
