"""What runs containers: the interface, plain processes, and the watchdog that enforces a lease."""
