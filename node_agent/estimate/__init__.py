"""What services will use, and this node's part in the federated learning that predicts it.

Placement never waits for learning. `docs/how-it-works/learning.md` follows a round from start to end.
"""
