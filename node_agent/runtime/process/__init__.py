"""The process runtime."""

from node_agent.runtime.process.runtime import ProcessRuntime

__all__ = ["ProcessRuntime"]
