"""Levelling channels changes no answer but by rounding, and makes INT8 of uneven ones accurate."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from library import toys
from servetune.backends.onnx.quantizing import convert, saturates
from servetune.tuning.calibration.levelling import balance, smooth
from servetune.tuning.calibration.scales import collect_ranges


class Uneven(nn.Module):
    """A shortcut, a grouped convolution, and a tensor that something else reads too."""

    def __init__(self):
        super().__init__()
        self.first, self.grouped = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.third, self.last = nn.Conv2d(8, 8, 1, bias=False), nn.Conv2d(8, 4, 1)
        self.first.weight.data[0] *= 100
        self.grouped.weight.data[:4, 0] /= 100
        self.third.weight.data[:, 0] /= 100

    def forward(self, x):
        x = self.first(x).relu()
        x = self.third((x + self.grouped(x)).relu())
        return self.last(x) + x.tanh().mean()


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("uneven") / "float.onnx"
    images = torch.rand(32, 1, 3, 8, 8)
    torch.onnx.export(Uneven().eval(), (images[0],), path, input_names=["x"], verbose=False)
    return path, [{"x": image.numpy()} for image in images]


def error(original, other, feeds):
    sessions = [onnxruntime.InferenceSession(str(path)) for path in (original, other)]
    a, b = (np.array([session.run(None, feed)[0] for feed in feeds]) for session in sessions)
    return np.linalg.norm(a - b) / np.linalg.norm(a - a.mean(axis=0))


def test_with_fine_steps_the_answers_are_the_same(uneven, tmp_path):
    source, feeds = uneven
    balance(source, tmp_path / "balanced.onnx", feeds, levels=2**22, threads=1)
    assert error(source, tmp_path / "balanced.onnx", feeds) < 1e-4


def test_int8_is_far_more_accurate(uneven, tmp_path):
    source, feeds = uneven
    balanced, errors = tmp_path / "balanced.onnx", []
    balance(source, balanced, feeds, 64 if saturates() else 127, threads=1)
    for path in (source, balanced):
        convert(path, tmp_path / "int8.onnx", "int8", ranges=collect_ranges(path, feeds))
        errors.append(error(source, tmp_path / "int8.onnx", feeds))
    assert errors[1] < errors[0] / 4


class UnevenLinear(nn.Module):
    """A tensor with two readers and a shortcut, a weight used twice, a Gemm, a silent channel."""

    def __init__(self):
        super().__init__()
        self.twice, self.other, self.last = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)
        self.sizes = nn.Buffer(torch.tensor([200.0, 0.0, *[1.0] * 14]))
        for layer in (self.twice, self.other, self.last):
            layer.weight.data[:, 0] /= 200

    def forward(self, x):
        x = x * self.sizes
        x = x + self.twice(x) * self.other(x)
        return self.last((x + self.twice(x)).mean(dim=1))


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    torch.manual_seed(0)
    folder, rows = tmp_path_factory.mktemp("linear"), torch.randn(32, 2, 5, 16)
    source, feeds = folder / "float.onnx", [{"x": row.numpy()} for row in rows]
    torch.onnx.export(UnevenLinear().eval(), (rows[0],), source, input_names=["x"], verbose=False)
    smooth(source, folder / "smoothed.onnx", feeds, threads=1)
    return source, folder / "smoothed.onnx", feeds


def test_smoothing_changes_no_answer(linear):
    assert error(*linear) < 1e-5


def test_smoothed_dynamic_int8_is_far_more_accurate(linear, tmp_path):
    source, smoothed, feeds = linear
    errors = []
    for path in (source, smoothed):
        convert(path, tmp_path / "int8.onnx", "int8")
        errors.append(error(source, tmp_path / "int8.onnx", feeds))
    assert errors[1] < errors[0] / 4


def test_a_weight_that_many_layers_share_is_not_copied(tmp_path):
    source, smoothed, x = tmp_path / "float.onnx", tmp_path / "smoothed.onnx", toys.rows(8)
    nodes = [toys.node("MatMul", f"x{n} w", f"x{n + 1}") for n in range(6)]
    ends = ({f"x{n}": (toys.FLOAT, ["n", x.shape[1]])} for n in (0, 6))
    toys.save(source, nodes, *ends, {"w": toys.weights(0, x.shape[1], x.shape[1])})
    smooth(source, smoothed, [{"x0": x}], threads=1)
    assert [weight.name for weight in onnx.load(smoothed).graph.initializer] == ["w"]
