"""The daemon that every node runs. Each folder holds one feature, and `agent.py` connects them."""
