"""The cloud's part in learning: it merges the zones' models and keeps their versions."""
