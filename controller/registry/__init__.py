"""The models of users."""
