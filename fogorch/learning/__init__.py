"""The learning engine, which moves and aggregates named arrays, and the estimator that it trains."""
