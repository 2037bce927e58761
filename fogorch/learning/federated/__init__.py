"""What users' own models and federations are made of. The controller, nodes and clients all use it."""
