"""Reads Compose files into a stack. `reader.py` has the steps in order."""

from fogorch.compose.reader import ComposeFile, read_compose, resolve_compose
from fogorch.compose.source import ComposeError

__all__ = ["ComposeError", "ComposeFile", "read_compose", "resolve_compose"]
