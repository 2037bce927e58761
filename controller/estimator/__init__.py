"""The rounds and versions of the resource estimator."""
