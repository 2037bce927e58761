"""What the measurements mean for placement."""
