"""The `fogorch` command."""
