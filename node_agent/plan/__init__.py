"""Who should run what: exclusions, scores, auctions and stewards."""
