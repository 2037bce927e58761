"""Fencing: the leases without which a fenced container does not run."""
