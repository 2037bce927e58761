"""Every call of the wire contract."""

from fogorch.learning import calls as learning_calls
from fogorch.learning.federated import calls as federated_calls
from fogorch.rpc import calls

CALLS = [
    call
    for module in (calls, learning_calls, federated_calls)
    for call in vars(module).values()
    if isinstance(call, calls.Call)
]
