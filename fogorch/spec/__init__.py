"""What users ask for: stacks, services, resources and constraints. These are values, with no I/O."""
