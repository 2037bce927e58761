"""The one way to reach another node."""
