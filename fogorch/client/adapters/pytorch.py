"""A PyTorch module as a participant."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fogorch.client.federated.roles import Evaluated, Fitted, Round
from fogorch.errors import InputError
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated.federations import ON_DEVICE, Method

Batches = Iterable[tuple[Any, Any]]


class TorchParticipant:
    """`train` and `test` give batches of inputs and targets, like a `DataLoader`. `loss` is a batch's mean.

    `optimizer` makes one from parameters, anew in each round. The setting `epochs` overrides that argument.

    For split learning the module is two in a row, named `device` and `server`, and the owner's aggregator is
    one of these too. With the setting `forward_only`, participants leave all back-propagation to it.
    """

    def __init__(
        self,
        module: Any,
        loss: Callable[[Any, Any], Any],
        train: Batches = (),
        test: Batches = (),
        *,
        optimizer: Callable[[Iterator[Any]], Any] | None = None,
        epochs: int = 1,
    ) -> None:
        import torch

        self._torch = torch
        self._module, self._loss, self._train, self._test, self._epochs = module, loss, train, test, epochs
        self._make_optimizer = optimizer or (
            lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9)
        )
        self._serving: tuple[Arrays, Any] | None = None

    def weights(self) -> Arrays:
        return _arrays(self._module)

    def fit(self, weights: Arrays, current: Round, /) -> Fitted:
        is_split = current.method is Method.SPLIT
        self._load(weights, is_part=is_split)
        module = self._half("device") if is_split else self._module
        is_frozen = is_split and bool(current.settings.get("forward_only"))
        optimizer = None if is_frozen else self._make_optimizer(module.parameters())
        given, samples = [parameter.detach().clone() for parameter in module.parameters()], 0
        module.train(not is_frozen)
        for _ in range(current.settings.get("epochs", self._epochs)):
            samples = 0
            for inputs, targets in self._placed(self._train):
                samples += len(targets)
                with self._torch.set_grad_enabled(not is_frozen):
                    outputs = module(inputs)
                if is_split:
                    batch = {"activations": outputs.detach().cpu().numpy(), "targets": targets.cpu().numpy()}
                    reply = current.consult(batch)
                if not optimizer:
                    continue
                optimizer.zero_grad()
                if is_split:
                    outputs.backward(self._tensor(reply["gradient"]))
                else:
                    self._loss(outputs, targets).backward()
                for parameter, start in zip(module.parameters(), given, strict=True) if current.mu else ():
                    if parameter.grad is not None:
                        parameter.grad += current.mu * (parameter.detach() - start)
                optimizer.step()
        return {name: array for name, array in self.weights().items() if name in weights}, samples

    def evaluate(self, weights: Arrays, current: Round, /) -> Evaluated:
        self._load(weights)
        self._module.eval()
        total, right, samples = 0.0, [], 0
        with self._torch.no_grad():
            for inputs, targets in self._placed(self._test):
                outputs = self._module(inputs)
                total += len(targets) * float(self._loss(outputs, targets))
                samples += len(targets)
                if outputs.ndim == 2 and targets.ndim == 1 and not targets.is_floating_point():
                    right.append(int((outputs.argmax(1) == targets).sum()))
        return (total / samples, {"accuracy": sum(right) / samples} if right else {}) if samples else None

    def serve(self, weights: Arrays, batch: Arrays, current: Round, /) -> Arrays:
        server = self._half("server")
        if not self._serving or self._serving[0] is not weights:
            self._load(weights)
            self._serving = (weights, self._make_optimizer(server.parameters()))
        optimizer, is_asked = self._serving[1], not current.settings.get("forward_only")
        activations = self._tensor(batch["activations"]).requires_grad_(is_asked)
        optimizer.zero_grad()
        self._loss(server.train()(activations), self._tensor(batch["targets"])).backward()
        optimizer.step()
        weights |= {f"server.{name}": array for name, array in _arrays(server).items()}
        return {"gradient": activations.grad.cpu().numpy()} if is_asked else {}

    def _load(self, weights: Arrays, *, is_part: bool = False) -> None:
        self._serving = None
        state = self._module.state_dict()
        own = {name: tuple(state[name].shape) for name in state if not is_part or name.startswith(ON_DEVICE)}
        for name in sorted(own.keys() | weights.keys()):
            if name not in weights or own.get(name) != weights[name].shape:
                raise InputError(f"the federation's model and this module differ in {name!r}")
        self._module.load_state_dict(
            {name: self._tensor(array) for name, array in weights.items()}, strict=False
        )

    def _half(self, name: str) -> Any:
        if name not in (halves := dict(self._module.named_children())):
            raise InputError("split learning takes `Sequential(OrderedDict(device=..., server=...))`")
        return halves[name]

    def _placed(self, batches: Batches) -> Iterator[tuple[Any, Any]]:
        where = next(self._module.parameters()).device
        return ((inputs.to(where), targets.to(where)) for inputs, targets in batches)

    def _tensor(self, array: Any) -> Any:
        return self._torch.tensor(array, device=next(self._module.parameters()).device)


def _arrays(module: Any) -> Arrays:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in module.state_dict().items()}
