"""Some rows of the joint examples, in a form that can go to a worker without the others."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mpcnet.data.batches import JointRows, OwnerValues
from mpcnet.data.own_data import Rows


def portable(joint: JointRows, clear: bool = True) -> JointRows:
    """The same rows, with just their own values: in the clear at their owner, or as held shares.

    It costs no traffic. The owner reads and prepares the rows here, so a worker needs no file.
    Without `clear`, the owner's values are left out.
    """
    rows, sources = np.unique(joint.rows), {}
    for place, (owner, source) in enumerate(joint.sources.items()):
        own = rows
        if joint.starts is not None:
            own = rows[np.searchsorted(joint.starts, rows, "right") - 1 == place]
            own = own - joint.starts[place]
        sources[owner] = _narrowed(source, own, clear and owner == joint.engine.channel.id)
    return replace(joint, sources=sources)


def _narrowed(source: OwnerValues, rows: Rows, clear: bool) -> OwnerValues:
    bare = replace(source, take=None, held=None)
    if not len(rows):
        return bare
    if source.held is not None:
        return replace(bare, held=partial(_pick, rows, source.held(rows)))
    if source.take is None or not clear:
        return bare
    return replace(bare, take=partial(_pick, rows, source.take(rows)))


def _pick(rows: Rows, values: Any, wanted: Rows) -> Any:
    return values[np.searchsorted(rows, wanted)]
