"""What lies beyond this node's zone, and how far away things are."""
