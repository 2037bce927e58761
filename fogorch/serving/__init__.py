"""`fogorch serve` and `fogorch twin`. They need the extra `serve`, and the agent imports none of this."""
