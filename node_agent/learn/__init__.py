"""This node's part in federated learning. `docs/how-it-works/learning.md` follows a round from start to end.

Placement never waits for any of it. During a partition each side has a gateway and learns by itself.
"""
