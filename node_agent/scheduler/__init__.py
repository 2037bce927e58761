"""Who should run what: exclusions, scoring and agreement, in a zone and across zones."""
