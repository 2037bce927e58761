"""Keeps each volume with the node that owns it, and deletes it only on request."""
