"""Warnings about arguments outside a function's domain, where the protocol hides nothing."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from mpcnet.online.dispatch import user_frame, user_line
from mpcnet.online.fixed import Fixed


def warn_where(outside: Callable[..., Any], fault: str, *operands: Any) -> None:
    """Give a RuntimeWarning at the user's line if `outside` holds for any of the values."""
    values = []
    for x in operands:
        if isinstance(x, Fixed):
            integers = x.engine.protocol.peek(x.share)
            if integers is None:
                return
            x = np.ldexp(integers, -x.scale)
        values.append(x)
    if np.any(outside(*values)):
        warnings.warn(f"{fault}{user_line()}", RuntimeWarning, stacklevel=user_frame()[1])
