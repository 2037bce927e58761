"""The parts that an agent is built from."""

import gc
from enum import Enum
from functools import partial
from types import MethodType

from fogorch.rpc.router import Router
from node_agent.signals import Signal


def parts_of(agent):
    """All objects of the agent's own classes that it can reach, through listeners and handlers too."""
    found, seen, waiting = [], set(), [agent]
    while waiting:
        each = waiting.pop()
        module = type(each).__module__
        is_part = module.startswith("node_agent.") and hasattr(each, "__dict__") and not is_value(each)
        if id(each) not in seen and (
            is_part or type(each) in (dict, tuple, MethodType, partial, Signal, Router)
        ):
            seen.add(id(each))
            found += [each] if is_part else []
            waiting += gc.get_referents(each)
    return found


def is_value(thing):
    options = getattr(thing, "__dataclass_params__", None)
    return bool(options and options.eq) or isinstance(thing, Enum)
