"""What this node keeps on its disk."""
