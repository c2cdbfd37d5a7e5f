"""A PyTorch module on secrets, through either importer."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from support.runs import run_program
from torch import nn

from mpcnet import ml

both_importers = pytest.mark.parametrize("importer", ["pytorch", "onnx"])


class Calls(nn.Module):
    """A module whose forward is `function(module, x)`. Its tensors are buffers, but for `plain`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            buffer = type(member) is torch.Tensor and name != "plain"
            (self.register_buffer if buffer else self.__setattr__)(name, member)

    def forward(self, x):
        return self.function(self, x)


def exported(module, x, **options):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        given = (torch.as_tensor(x),)
        torch.onnx.export(module, given, file, input_names=["x"], dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def converted(importer, module, x, setup="emulated", **options):
    """The module's result for x. Party 1 has the module, and party 0 the input."""

    def program(party):
        loaded = ml.load(party, "model", owner=1)
        with ml.no_grad():
            return loaded(party.input("x", owner=0)).reveal()

    model = exported(module, x, **options) if importer == "onnx" else module
    return run_program(setup, program, [{"x": np.asarray(x)}, {"model": model}]).results[0]


def original(module, x):
    with torch.no_grad():
        return module(torch.as_tensor(x)).numpy()
