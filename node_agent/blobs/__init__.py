"""The files, secrets and images that tasks need."""
