"""The registry and federations, for their users."""
