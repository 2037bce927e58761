"""Admits tasks to this node, and keeps their containers running."""
