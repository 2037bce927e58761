"""The Python client and the Compose reader."""
