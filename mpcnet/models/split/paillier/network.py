"""A step of the split network, as the guest takes it and as a host does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from mpcnet.ml import functional as F
from mpcnet.ml import nn, optim
from mpcnet.ml.layers import init
from mpcnet.ml.layers.module import secret
from mpcnet.ml.scaling import Floats
from mpcnet.models.split.paillier.engines import values_of
from mpcnet.models.split.paillier.interactive import GuestSide, HostSide, Side
from mpcnet.online import Tensor
from mpcnet.online.autograd import gradient_of
from mpcnet.online.graph import no_grad

S = TypeVar("S", bound=Side, covariant=True)
Optimizers = Sequence[optim.Optimizer]
Losses = Callable[[Tensor], Tensor]  # each row's, from the outputs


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


@dataclass(frozen=True, repr=False)
class Role(ABC, Generic[S]):
    """A party's side of the interactive layer, and its own layers."""

    side: S
    network: nn.Module

    @abstractmethod
    def outputs(self, features: Floats) -> Floats | None:
        """The top network's outputs, at the guest."""

    @abstractmethod
    def step(
        self, features: Floats, kept: int, optimizers: Optimizers, losses_of: Losses
    ) -> Tensor | None:
        """Learn from the `kept` rows with the highest losses. The guest returns every row's loss.

        The hosts' weights in the interactive layer follow the rate of the guest's last optimizer.
        """


class Guest(Role[GuestSide]):
    def outputs(self, features: Floats) -> Floats:
        with no_grad():
            return values_of(self.network(features, secret(self.side.forward(len(features)))))

    def step(
        self, features: Floats, kept: int, optimizers: Optimizers, losses_of: Losses
    ) -> Tensor:
        hosts = nn.Parameter(self.side.forward(len(features)))
        losses, rows = losses_of(self.network(features, hosts)), np.arange(len(features))
        if kept < len(rows):
            rows = np.sort(np.argsort(-values_of(losses), kind="stable")[:kept])
            self.side.choose(rows)
        losses[rows].mean().backward()
        flow = gradient_of(hosts)  # with the mean's factor apart, which keeps the low bits
        assert flow is not None
        rate = optimizers[-1].param_groups[0]["lr"]
        self.side.backward(values_of(flow.tensor)[rows] * (flow.factor * kept), rate)
        _descend(optimizers)
        return losses.detach()


class Host(Role[HostSide]):
    def outputs(self, features: Floats) -> None:
        with no_grad():
            self.side.forward(values_of(self.network(secret(features))))

    def step(self, features: Floats, kept: int, optimizers: Optimizers, losses_of: Losses) -> None:
        activations = self.network(secret(features))
        self.side.forward(values_of(activations))
        if kept < len(features):
            activations = activations[self.side.chosen(kept)]
        if (gradients := self.side.backward()) is not None:
            (activations * secret(gradients)).sum(1).mean().backward()
            _descend(optimizers)


def _descend(optimizers: Optimizers) -> None:
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
