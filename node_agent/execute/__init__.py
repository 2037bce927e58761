"""Admitting tasks to this node and keeping their containers running."""
