"""The preprocessing store, which keeps correlated randomness on disk for a later run.

A store is a folder of one party. Each filling makes a new *generation* of items, which serves one
run. See docs/how-to/offline.md and docs/reference/formats.md.
"""

from mpcnet.preproc.store.dealt import serve_store
from mpcnet.preproc.store.drawing import StoreSource, agree_on_store
from mpcnet.preproc.store.filling import Filled, fill
from mpcnet.preproc.store.folder import Store, WorkerStore, read_state, worker_folder
from mpcnet.preproc.store.index import Plan, disk_bytes
from mpcnet.preproc.store.ledger import Ledger
from mpcnet.preproc.store.state import Binding, State

__all__ = [
    "Binding",
    "Filled",
    "Ledger",
    "Plan",
    "State",
    "Store",
    "StoreSource",
    "WorkerStore",
    "agree_on_store",
    "disk_bytes",
    "fill",
    "read_state",
    "serve_store",
    "worker_folder",
]
