"""What the nodes know together, and how it reaches each of them."""
