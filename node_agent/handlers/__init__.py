"""What this node does about an anomaly, an overload, or work that is out of place."""
