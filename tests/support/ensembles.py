"""Tables with awkward columns, and the models that XGBoost, LightGBM and scikit-learn export."""

import warnings

import numpy as np
import onnx
from onnx import helper
from support.onnx_models import model_of, with_model

from mpcnet.ml.importers import loading
from mpcnet.ml.trees import keys

SIZES = np.array([1e-4, 1, 1e6, 30, 1e-9])
CLASSES = np.array(["ash", "elm", "oak"])


def table(rows=300, gaps=0.0, seed=0, sizes=SIZES):
    """Features of all sizes with repeated values, and a number that depends on all of them."""
    draw = np.random.default_rng(seed)
    z = np.round(draw.normal(size=(rows, len(sizes))), 1)
    y = z @ np.resize([1, -1, 0.8, 0.6, -0.7], len(sizes)) + z[:, 0] * z[:, 1]
    x = np.float32((z + np.resize([3, 0, 5, 0, 0], len(sizes))) * sizes)
    return np.where(draw.random(x.shape) < gaps, np.nan, x), y


def classes(y, count):
    return np.digitize(y, np.quantile(y, np.arange(1, count) / count))


def exported(model, x, **options):
    """A fitted model as its usual converter writes it."""
    with warnings.catch_warnings(action="ignore"):
        import onnxmltools
        import skl2onnx
        from onnxmltools.convert.common.data_types import FloatTensorType

        package = type(model).__module__.partition(".")[0]
        if package == "sklearn":
            return skl2onnx.to_onnx(model, x[:1], **options)
        types = [("x", FloatTensorType([None, x.shape[1]]))]
        return getattr(onnxmltools, f"convert_{package}")(model, initial_types=types, **options)


def saved(model, path):
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, path := path / "model.onnx")
    else:
        model.save_model(path := path / "model.json")
    return path


def graph_of(nodes, width=1, outputs=("y",), **initializers):
    """A model of ONNX-ML nodes on the input `x`."""
    model = model_of(nodes, {"x": np.zeros((1, width), "f4")}, outputs, **initializers)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def ml_node(op, inputs=("x",), outputs=("y",), **attributes):
    given = {name: x for name, x in attributes.items() if x is not None}
    return helper.make_node(op, inputs, outputs, domain="ai.onnx.ml", **given)


def on_floats(source, x, setup="emulated", **options):
    """The result of `ml.load`, as a program gets it."""
    return with_model(source, lambda model, x: model(x).reveal(), setup, {"x": x}, **options)


def on_keys(source, x, setup="emulated", **options):
    """The result of the model that a job runs."""
    return on_floats(loading.read(source).on_keys(), np.int32(keys.of(x)), setup, **options)
