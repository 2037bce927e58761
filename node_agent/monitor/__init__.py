"""What this machine has, and what it uses now."""
