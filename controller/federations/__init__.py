"""The federations of users."""
