"""Linear and logistic models, solved to their optimum on rows that come a chunk at a time."""

from mpcnet.ml.glm.problem import Problem
from mpcnet.ml.glm.rows import Workers
from mpcnet.ml.glm.scales import PENALTY
from mpcnet.ml.glm.solver import Solution, Solver

__all__ = ["PENALTY", "Problem", "Solution", "Solver", "Workers"]
