"""A step of the split network, as the guest takes it and as a host does."""

from collections.abc import Callable, Sequence

import numpy as np

from mpcnet.ml import functional as F
from mpcnet.ml import nn, optim
from mpcnet.ml.layers import init
from mpcnet.ml.layers.module import secret
from mpcnet.ml.scaling import Floats
from mpcnet.models.split.paillier.engines import values_of
from mpcnet.models.split.paillier.interactive import GuestSide, HostSide
from mpcnet.online import Tensor
from mpcnet.online.autograd import gradient_of
from mpcnet.online.graph import no_grad


class OwnWeights(nn.Module):
    """The guest's part of the interactive layer: the bias, and its own activations' weights."""

    def __init__(self, width: int, size: int, deviation: float) -> None:
        self.weight = init.uniform((size, width), 3**0.5 * deviation) if width else None
        self.bias = init.constant((size,), 0)


class GuestNetwork(nn.Module):
    """All that the guest holds in the clear. It has no `bottom` if it has no features."""

    def __init__(
        self, bottom: nn.Module | None, interactive: OwnWeights, after: nn.Module, top: nn.Module
    ) -> None:
        self.bottom, self.interactive, self.after, self.top = bottom, interactive, after, top

    def forward(self, features: Floats, hosts: Tensor) -> Tensor:
        joint = hosts + self.interactive.bias
        if self.bottom is not None and self.interactive.weight is not None:
            joint = joint + F.linear(self.bottom(secret(features)), self.interactive.weight)
        outputs: Tensor = self.top(self.after(joint))
        return outputs


class HostNetwork(nn.Module):
    def __init__(self, bottom: nn.Module) -> None:
        self.bottom = bottom

    def forward(self, features: Floats) -> Tensor:
        activations: Tensor = self.bottom(secret(features))
        return activations


class Guest:
    def __init__(self, side: GuestSide, network: GuestNetwork) -> None:
        self.side, self.network = side, network

    def outputs(self, features: Floats) -> Floats:
        with no_grad():
            return values_of(self.network(features, secret(self.side.forward(len(features)))))

    def step(
        self,
        features: Floats,
        losses_of: Callable[[Tensor], Tensor],
        kept: int,
        optimizers: Sequence[optim.Optimizer],
        rate: float,
    ) -> Tensor:
        """Learn from the `kept` rows with the highest losses. Returns every row's loss.

        `losses_of` gives those from the outputs, and `rate` is that of the hosts' weights.
        """
        hosts = nn.Parameter(self.side.forward(len(features)))
        losses, rows = losses_of(self.network(features, hosts)), np.arange(len(features))
        if kept < len(rows):
            rows = np.sort(np.argsort(-values_of(losses), kind="stable")[:kept])
            self.side.choose(rows)
        losses[rows].mean().backward()
        flow = gradient_of(hosts)  # with the mean's factor apart, which keeps the low bits
        assert flow is not None
        self.side.backward(values_of(flow.tensor)[rows] * (flow.factor * kept), rate)
        _descend(optimizers)
        return losses.detach()


class Host:
    def __init__(self, side: HostSide, network: HostNetwork) -> None:
        self.side, self.network = side, network

    def outputs(self, features: Floats) -> None:
        with no_grad():
            self.side.forward(values_of(self.network(features)))

    def step(self, features: Floats, kept: int, optimizers: Sequence[optim.Optimizer]) -> None:
        activations = self.network(features)
        self.side.forward(values_of(activations))
        if kept < len(features):
            activations = activations[self.side.chosen(kept)]
        if (gradients := self.side.backward()) is not None:
            (activations * secret(gradients)).sum(1).mean().backward()
            _descend(optimizers)


def _descend(optimizers: Sequence[optim.Optimizer]) -> None:
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
