"""What users and new nodes call."""
