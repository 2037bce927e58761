"""The real agent on virtual time, with a virtual network, disk and container runtime."""
