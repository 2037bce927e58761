"""Blobs as trees of encrypted chunks, and their keys. The client and the agent share this."""
