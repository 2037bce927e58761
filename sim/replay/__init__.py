"""Runs the agent's own rules over recorded data."""
