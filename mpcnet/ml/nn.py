"""Layers and losses on secret tensors, as in `torch.nn`."""
# ruff: noqa: F403

from mpcnet.ml import functional as functional
from mpcnet.ml import utils as utils
from mpcnet.ml.layers.activations import *
from mpcnet.ml.layers.attention import *
from mpcnet.ml.layers.basic import *
from mpcnet.ml.layers.capsules import *
from mpcnet.ml.layers.convolution import *
from mpcnet.ml.layers.dropout import *
from mpcnet.ml.layers.losses import *
from mpcnet.ml.layers.module import *
from mpcnet.ml.layers.normalization import *
from mpcnet.ml.layers.pooling import *
from mpcnet.ml.layers.recurrent import *
from mpcnet.ml.layers.replicas import *

__all__ = [name for name, x in dict(vars()).items() if isinstance(x, type)]
