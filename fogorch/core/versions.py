"""Which nodes can run which requests, while a fleet has several releases."""

RELEASE = "0.1.0"

PROTOCOL = 1
"""It rises whenever a request or a binding gains a field. Release 0.1.0 states none, which reads as 0."""
