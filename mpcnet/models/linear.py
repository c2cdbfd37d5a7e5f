"""`kind: logistic` and `kind: linear`: one linear layer, by default solved by Newton's method."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mpcnet.config import layer_kinds
from mpcnet.config.job_file import Job
from mpcnet.data.dataset import Dataset, padded_rows
from mpcnet.errors import ConvergenceError
from mpcnet.ml import estimating, functional, glm, nn, scaling
from mpcnet.ml.resuming import State
from mpcnet.models.architecture import Architecture, sequence
from mpcnet.models.checkpoints.checkpointer import Checkpointer
from mpcnet.models.context import RunContext
from mpcnet.models.description import outputs_for
from mpcnet.models.fitting import Fitted
from mpcnet.models.kind import ModelKind
from mpcnet.models.parallel.work import SolverWorkers
from mpcnet.models.saved_model import Trained
from mpcnet.online import Party, Tensor
from mpcnet.online.fixed import Fixed

CONVERGED = "whether the fit has converged"

_OCTAVES = range(-60, 100)  # of 1 over the mean weight; beyond them a penalty is 0 or the strongest
_STRONGEST = 1 << 15  # a penalty that leaves nothing of a coefficient


class LinearArchitecture(Architecture):
    """Its module is the layer itself, which starts at zero."""

    def build(self) -> nn.Module:
        module: nn.Module = sequence(self.layers, self.shape)[0]
        module.load_state_dict({name: x * 0 for name, x in module.state_dict().items()})
        return module

    def _prefix(self, end: int) -> str:
        return ""


class Linear(ModelKind):
    description = LinearArchitecture

    def describe(self, job: Job, data: Dataset) -> Architecture:
        layer = layer_kinds.Linear(kind="Linear", out_features=outputs_for(data.classes))
        shape = (math.prod(data.features.shape),)
        return LinearArchitecture.of(job, data.form, shape, data.classes, (layer,))

    def fit(
        self, party: Party, job: Job, model: Trained, data: Dataset, context: RunContext
    ) -> Fitted:
        if job.optimizer != "newton":
            return super().fit(party, job, model, data, context)
        return Fitted(_solve(party, job, model.module, data, context))


def _solve(
    party: Party, job: Job, module: nn.Module, data: Dataset, context: RunContext
) -> dict[str, Any]:
    """Give the linear layer its optimal weights, and return the entries for the report."""
    engine = party.engine
    problem = glm.Problem(
        rows=padded_rows(job, data),
        features=math.prod(data.features.shape),
        classes=len(data.classes) if data.classes else None,
        C=(job.model.C or 1.0) if job.model.penalized else math.inf,
        standardized=data.form != "values" and data.weights is None,
    )
    iterations = job.train.max_iter or problem.iterations
    with party.phase("train"):
        tables: list[Any] = [data.features.part(data.training), data.labels.part(data.training)]
        balanced, penalty = job.train.balanced, None
        if data.weights is not None:
            weights = data.weights.part(data.training)
            tables.append(_balanced(data, problem.rows) if balanced else weights)
            if job.model.penalized:
                penalty, problem = _penalty(problem, data), replace(problem, C=math.inf)
        solver = glm.Solver(
            problem,
            tables,
            balanced=balanced and data.weights is None,
            penalty=penalty,
            workers=SolverWorkers(context.workers) if context.workers else None,
        )
        pace = Checkpointer(
            engine, context.checkpoints, problem.rows * problem.size, job.train.checkpoint_every
        )
        coefficients, failed = solver.solve(iterations, _Migrating(pace), context.observer.progress)
        if failed.reveal(engine.channel.group, CONVERGED):
            engine.fail_together(ConvergenceError(_advice(job, iterations)))
        found = Tensor(coefficients.rescale(engine.precision))
        module.load_state_dict({"weight": found[:, :-1], "bias": found[:, -1]})
    layers = {"0": {"type": "Linear", **party.phases["train"]}}
    return {"optimizer": "newton", "steps": iterations, "stopped": None, "layers": layers}


def _penalty(problem: glm.Problem, data: Dataset) -> Fixed:
    """Each coefficient's penalty, divided by the mean weight as the rows' losses are."""
    unit = data.inverse_mean_weight
    assert unit is not None
    table = (lambda e: min(math.ldexp(problem.penalty, e), _STRONGEST)), glm.PENALTY
    (power,) = scaling.look_up(unit.exponent, _OCTAVES, table)
    penalized = np.arange(problem.shape[1]) < problem.features
    return power.wide_product(unit.mantissa, glm.PENALTY).times(penalized)


def _balanced(data: Dataset, padded: int) -> Tensor:
    """Training weights with the same sum, of which every class that has any gets an equal part."""
    assert data.weights is not None
    rows, count = np.resize(data.training, padded), len(data.training)
    weights = data.weights[rows] * (np.arange(padded) < count)
    members = functional.one_hot(data.labels[rows], len(data.classes or ()))
    each = weights * (members @ estimating.balanced(members, weights))
    return Tensor(each.fixed.assume(weights.fixed.bound))[:count]


def _advice(job: Job, iterations: int) -> str:
    advice = f"raise train.max_iter, say to {2 * iterations:,}"
    if job.model.penalized:
        advice += ", or lower model.C"
    elif job.measured:
        advice += "; if a column nearly follows from others, ignore it or set `model.penalty: l2`"
    else:
        advice += "; if the features tell the classes apart, set `model.penalty: l2`"
    count = f"{iterations:,} iteration{'s' * (iterations != 1)}"
    return f"the fit has not converged after {count}, so no model is saved or revealed: {advice}"


class _Migrating:
    """Checkpoints that may stem from release 0.1.0, in which this job trained on minibatches.

    The solver then starts from the weights so far, and its steps are numbered on from theirs.
    """

    def __init__(self, pace: Checkpointer) -> None:
        self._pace, self._earlier = pace, 0

    def resume(self, load: Callable[[State], None]) -> None:
        def migrated(state: State) -> None:
            if "history" in state:
                weight, bias = (state["model"][0]["tensors"][name] for name in ("weight", "bias"))
                origin: Any = np.concatenate([weight, bias[:, None]], 1)
                state = {"origin": origin.fixed, "earlier": state["history"][0]["steps"]}
            self._earlier = int(state["earlier"])
            load(state)

        self._pace.resume(migrated)

    def reach(self, steps: int, state: Callable[[], State]) -> None:
        self._pace.reach(self._earlier + steps, lambda: {**state(), "earlier": self._earlier})
