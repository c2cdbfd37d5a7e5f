"""Machine learning on secret tensors, with the names of PyTorch, Keras and scikit-learn."""

from mpcnet.ml import functional, metrics, nn, optim
from mpcnet.ml.estimators import LinearRegression, LogisticRegression
from mpcnet.ml.importers.hub.inputs import load_image_processor, load_tokenizer
from mpcnet.ml.importers.loading import disclosure, load
from mpcnet.ml.summary import summary
from mpcnet.ml.training import evaluate, fit, predict
from mpcnet.ml.trees.estimators import GradientBoostingClassifier, GradientBoostingRegressor
from mpcnet.online.autograd import checkpoint
from mpcnet.online.graph import enable_grad, no_grad

__all__ = [
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "LinearRegression",
    "LogisticRegression",
    "checkpoint",
    "disclosure",
    "enable_grad",
    "evaluate",
    "fit",
    "functional",
    "load",
    "load_image_processor",
    "load_tokenizer",
    "metrics",
    "nn",
    "no_grad",
    "optim",
    "predict",
    "summary",
]
