"""Predicts what a service will use. It does no I/O, so the agent and `fogorch replay` share it."""
