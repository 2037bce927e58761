"""The process runtime."""

from node_agent.execute.process.runtime import ProcessRuntime

__all__ = ["ProcessRuntime"]
