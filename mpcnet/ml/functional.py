"""Layers, activations and losses as functions, as in `torch.nn.functional`."""
# ruff: noqa: F403

from mpcnet.ml.functions import activations as _activations
from mpcnet.ml.functions import attention as _attention
from mpcnet.ml.functions import bags as _bags
from mpcnet.ml.functions import capsules as _capsules
from mpcnet.ml.functions import convolution as _convolution
from mpcnet.ml.functions import dropout as _dropout
from mpcnet.ml.functions import linear as _linear
from mpcnet.ml.functions import losses as _losses
from mpcnet.ml.functions import normalization as _normalization
from mpcnet.ml.functions import pooling as _pooling
from mpcnet.ml.functions import rearranging as _rearranging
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

__all__: list[str] = []
__all__ += _activations.__all__
__all__ += _attention.__all__
__all__ += _bags.__all__
__all__ += _capsules.__all__
__all__ += _convolution.__all__
__all__ += _dropout.__all__
__all__ += _linear.__all__
__all__ += _losses.__all__
__all__ += _normalization.__all__
__all__ += _pooling.__all__
__all__ += _rearranging.__all__
