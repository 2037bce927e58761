"""Lets a container reach the services of its stack's other groups by name, on whichever node they run."""
