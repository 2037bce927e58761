"""What this node does about an anomaly or an overload."""
