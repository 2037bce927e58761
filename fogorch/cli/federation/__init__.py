"""`fogorch federation`."""
