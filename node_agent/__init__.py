"""The daemon that every node runs. Its sub-packages follow the loop: monitor, analyze, plan, execute."""
