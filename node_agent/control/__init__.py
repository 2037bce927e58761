"""What users ask of any node: storing their requests, and reporting on the zone."""
