"""What a node does when it has lost some of its stored state."""
