"""Records, identity and the wire: what every other part shares."""
