"""Runs Compose files on fleets of small machines. The public surface is what `fogorch.client` exports."""
