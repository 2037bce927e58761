"""Predicts what a service will use. It does no I/O, so the agent and `fogorch replay` share it."""

RISK = 0.02
"""The share of the time for which a node may be overloaded, unless its operator says otherwise."""
