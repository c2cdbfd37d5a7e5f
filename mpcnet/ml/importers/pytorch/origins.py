"""The walk through a traced model that finds its fine weights."""

from functools import cache, reduce

from mpcnet.ml.importers.forms import HIDDEN, NORMALIZED, RAW, Factors, Kind, Origin
from mpcnet.ml.importers.pytorch import values
from mpcnet.ml.importers.pytorch.graph import Part
from mpcnet.ml.importers.pytorch.rewriting import SCALING
from mpcnet.ml.importers.pytorch.shapes import MAKERS, MEASURES
from mpcnet.ml.importers.pytorch.steps import Step

_BOUNDED = ("norm", "normalize", "sigmoid", "softmax", "standardize", "tanh")


def _kind(op: str) -> Kind:
    op = op.removesuffix("_")
    if op in (*SCALING, "F.prelu", "outer", "over_root"):
        return "factor"
    if op in ("bmm", "einsum", "matmul", "mm"):
        return "matrix"
    if op in ("F.linear", "addmm") or op.startswith("F.conv"):
        return "layer"
    bounded = op.removeprefix("F.") in _BOUNDED[1:] or (op[:2] == "F." and op.endswith("_norm"))
    return "normalization" if bounded else "other"


def walk(parts: list[Part], factors: Factors) -> set[str]:
    """It gives the names of the tensors that the model has or uses."""

    def below(index: int, names: list[str]) -> int:
        return reduce(lambda at, name: parts[at].children[name], names, index)

    def of_layer(part: Part, level: int) -> int:
        if any(word in part.name.lower() for word in _BOUNDED) and "Hard" not in part.name:
            return NORMALIZED
        if "Embedding" in part.name:
            return HIDDEN
        weights = Origin(weights=frozenset(part.tensors.values()))
        level = factors.through("layer", [Origin(level), weights]).level
        if part.settings.get("norm_first"):
            return level
        return reduce(lambda level, child: through(child, level), part.children.values(), level)

    def of_step(index: int, step: Step, results: list[Origin]) -> Origin:
        operands = [results[ref] for ref in values.refs([step.args, {"dict": step.options}])]
        if step.op == "held":
            return Origin(weights=frozenset([str(step.args[0])]))
        if step.op == "own":
            *path, name = str(step.args[0]).split(".")
            part = parts[below(index, path)]
            return Origin(weights=frozenset([(part.tensors | part.unsaved)[name]]))
        if step.op == "call":
            level = max(x.level for x in [Origin(), *operands])
            factors.through("matrix", operands)  # for weights that a child is given
            return Origin(through(below(index, str(step.args[0]).split(".")), level))
        if step.op in MEASURES or step.op in MAKERS:
            return Origin()
        shaped = step.op in ("to", "type") or step.op.endswith("_as")
        result = factors.through(_kind(step.op), operands[: 1 if shaped else None])
        if step.op == "setitem":
            results[next(values.refs(step.args))] = result
        return result

    @cache
    def through(index: int, level: int) -> int:
        """The level of a module's results."""
        if (part := parts[index]).native or part.forward is None:
            return of_layer(part, level)
        levels = [NORMALIZED]
        for trace in part.forward.traces:
            for path in trace.paths:
                results = [Origin(level)] * values.check({"dict": trace.pattern}, slots=True)
                for step in path:
                    results.append(of_step(index, step, results))
                levels.append(results[-1].level)
        return max(levels)

    through(len(parts) - 1, RAW)
    traces = (trace for part in parts if part.forward for trace in part.forward.traces)
    held = {
        str(x.args[0]) for trace in traces for path in trace.paths for x in path if x.op == "held"
    }
    return held.union(*((part.tensors | part.unsaved).values() for part in parts))
