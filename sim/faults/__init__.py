"""Fault runs: users change stacks while machines and the network fail at random. Then the faults stop."""
