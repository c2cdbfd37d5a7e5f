"""The solver's fixed-point scales. None depends on the engine's precision."""

FEATURE = 20  # also of logits and probabilities
COEFFICIENT = 22
VARIANCE = 32  # of a row's label, and of its error, in `Terms.derivatives`
GRADIENT = 36
CURVATURE = 40
PENALTY = 44
DECREMENT = 50  # of a gradient times a step
