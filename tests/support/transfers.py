"""Preprocessing by oblivious transfer, with all parties in this process."""

import itertools
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

from support.memory import run_in_memory

from mpcnet.crypto import groups
from mpcnet.crypto.streams import Stream, new_seed
from mpcnet.preproc.source import expand

_scalar = cache(lambda index, draw=groups.new_scalar: draw())
_REMEMBERED = {
    name: cache(getattr(groups, name)) for name in ("generate", "multiply", "add", "subtract")
}


@contextmanager
def quick_base_transfers():
    """Runs draw the same scalars, so their points can be remembered. Seeds and choices are new."""
    new_scalar = partial(next, map(_scalar, itertools.count()))
    with mock.patch.multiple(groups, new_scalar=new_scalar, **_REMEMBERED):
        yield


def make(count, kinds, seeds=None):
    """One `make`. A party's result has, for each kind, its shares of all slots."""
    from mpcnet.preproc.ot import OtMaker

    def party(channel):
        stream = Stream("test", seeds[channel.id] if seeds else new_seed())
        records = OtMaker(channel, stream).make(list(enumerate(kinds)))
        items = map(partial(expand, stream), itertools.count(), kinds, records)
        return [[*item.masks, *item.derived()] for item in items]

    with quick_base_transfers():
        return run_in_memory([party] * count)
