"""Layers and losses on secret tensors, as in `torch.nn`."""
# ruff: noqa: F403

from mpcnet.ml import functional as functional
from mpcnet.ml import utils as utils
from mpcnet.ml.layers import (
    activations,
    attention,
    basic,
    capsules,
    convolution,
    dropout,
    losses,
    module,
    normalization,
    pooling,
    recurrent,
    replicas,
)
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

__all__: list[str] = []
__all__ += activations.__all__
__all__ += attention.__all__
__all__ += basic.__all__
__all__ += capsules.__all__
__all__ += convolution.__all__
__all__ += dropout.__all__
__all__ += losses.__all__
__all__ += module.__all__
__all__ += normalization.__all__
__all__ += pooling.__all__
__all__ += recurrent.__all__
__all__ += replicas.__all__
