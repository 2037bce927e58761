"""The signed records that nodes pass on, and which of two wins."""
