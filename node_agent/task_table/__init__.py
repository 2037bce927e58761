"""The tasks that this node has admitted, and what it tells the zone about them."""
