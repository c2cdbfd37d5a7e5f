"""Material that is made ahead and kept on disk: see docs/offline.md and docs/formats.md."""

from mpcnet.preproc.store.dealt import serve_stock
from mpcnet.preproc.store.drawing import StockSource, agree_on_stock
from mpcnet.preproc.store.filling import Filled, fill
from mpcnet.preproc.store.folder import LaneStore, Store, lane_folder, read_state
from mpcnet.preproc.store.index import Plan, disk_bytes
from mpcnet.preproc.store.ledger import Ledger
from mpcnet.preproc.store.state import Binding, State

__all__ = [
    "Binding",
    "Filled",
    "LaneStore",
    "Ledger",
    "Plan",
    "State",
    "StockSource",
    "Store",
    "agree_on_stock",
    "disk_bytes",
    "fill",
    "lane_folder",
    "read_state",
    "serve_stock",
]
