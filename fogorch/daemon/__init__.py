"""What the agent, the controller and the topology source share as system services."""
