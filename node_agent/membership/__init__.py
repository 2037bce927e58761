"""Who is in the zone, and who is alive."""
