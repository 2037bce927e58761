"""Runs a scenario with the real agents and with the baselines, and measures them all in one way."""
