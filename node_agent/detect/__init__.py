"""Finds taints and anomalies in what the monitor measures."""
