"""Layers, activations and losses as functions, as in `torch.nn.functional`."""
# ruff: noqa: F403

from mpcnet.ml.functions.activations import *
from mpcnet.ml.functions.attention import *
from mpcnet.ml.functions.bags import *
from mpcnet.ml.functions.capsules import *
from mpcnet.ml.functions.convolution import *
from mpcnet.ml.functions.dropout import *
from mpcnet.ml.functions.linear import *
from mpcnet.ml.functions.losses import *
from mpcnet.ml.functions.normalization import *
from mpcnet.ml.functions.pooling import *
from mpcnet.ml.functions.rearranging import *

__all__ = [name for name in dir() if not name.startswith("_")]
