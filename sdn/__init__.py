"""Finds the network's graph, and streams it to the agents."""
