"""Generalized linear models and Cox's model, solved to their optimum a chunk of rows at a time."""

from mpcnet.ml.glm.problem import MAX_COEFFICIENTS, Problem
from mpcnet.ml.glm.rows import Workers
from mpcnet.ml.glm.scales import PENALTY
from mpcnet.ml.glm.solver import Optimum, Solution, Solver

__all__ = ["MAX_COEFFICIENTS", "PENALTY", "Optimum", "Problem", "Solution", "Solver", "Workers"]
