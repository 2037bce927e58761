"""Spreads records, and probes other nodes."""
