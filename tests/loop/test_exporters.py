"""Layers that torch exports wrongly or not at all: right at every size claimed, or refused."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from servetune import versions
from servetune.backends.onnx.session import Session
from servetune.errors import Untunable
from servetune.model import structure
from servetune.traffic.envelope import Envelope
from servetune.traffic.layout import Box, Layout
from servetune.traffic.signature import Signature
from servetune.tuning.original.export import export
from servetune.tuning.original.module import Original

needs_both = pytest.mark.skipif(versions.traces(), reason="this torch has one exporter")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


class Graph:
    def __init__(self, module, example, dims, folder, trace=True):
        self.module, layout = module.eval(), Layout(inputs=dims)
        arguments = structure.describe(structure.flatten_call(tuple(example), {}, []))
        signature = Signature(module="m", arguments=arguments, names=tuple(dims))
        original = Original(module, signature, torch.device("cpu"))
        original.prove_pure([example])
        bounds, conditions = export(original, layout, example, folder / "model.onnx", trace)
        low, high = zip(*(bounds[axis] for axis in layout.axes))
        self.envelope = Envelope(layout=layout, boxes=(Box(low, low, high),), conditions=conditions)
        self.session = Session(folder / "model.onnx", 1)

    def __call__(self, *inputs):
        return [*map(torch.from_numpy, self.session.run([tensor.numpy() for tensor in inputs]))]

    def claims(self, *inputs):
        return self.envelope.admits(tuple(tensor.shape for tensor in inputs))

    def check(self, *inputs):
        assert self.claims(*inputs)
        expected = tree_leaves(self.module(*inputs))
        torch.testing.assert_close(self(*inputs), expected, atol=1e-4, rtol=1e-4)


class Packs(nn.Module):
    def __init__(self, kind=nn.LSTM, is_sorted=False, whole=False, between=lambda packed: packed):
        super().__init__()
        self.rnn = kind(4, 3, 2, bidirectional=True)
        self.is_sorted, self.whole, self.between = is_sorted, whole, between

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=self.is_sorted)
        packed, last = self.rnn(self.between(packed))
        total = x.shape[1] if self.whole else None
        return pad_packed_sequence(packed, True, -7.0, total), last


def packed_graph(module, folder):
    example = [torch.randn(2, 6, 4), torch.tensor([6, 3])]
    return Graph(module, example, {"x": ("batch", "length", 4), "lengths": ("batch",)}, folder)


@pytest.mark.parametrize(("kind", "whole"), [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)])
def test_packed_sequences_keep_their_order_filler_and_length(tmp_path, kind, whole):
    graph = packed_graph(Packs(kind, whole=whole), tmp_path)
    for width, lengths in [(1, [1]), (9, [2, 9, 5]), (9, [4, 4]), (20, [1, 3, 2, 3])]:
        graph.check(torch.randn(len(lengths), width, 4), torch.tensor(lengths))


def test_lengths_that_torch_rejects_get_no_finite_answer(tmp_path):
    graph = packed_graph(Packs(is_sorted=True), tmp_path)
    graph.check(torch.randn(2, 6, 4), torch.tensor([5, 5]))
    for lengths in ([3, 6], [6, 0], [7, 2]):
        assert not graph(torch.randn(2, 6, 4), torch.tensor(lengths))[0].isfinite().any()


@pytest.mark.parametrize(
    "between",
    [lambda p: p._replace(data=p.data.relu()), lambda p: p._replace(data=2 * p.data)],
    ids=["method", "operator"],
)
def test_reading_the_inside_of_a_packed_sequence_is_refused(tmp_path, between):
    with pytest.raises(Untunable, match="inside of a packed sequence") as raised:
        packed_graph(Packs(between=between), tmp_path)
    assert raised.value.refusal.where.startswith("test_exporters.py:")


class Recurs(nn.Module):
    def __init__(self, test):
        super().__init__()
        self.rnn, self.test = nn.GRU(4, 3, bidirectional=True), test

    def forward(self, x):
        hidden = self.rnn(x)[0]
        return -hidden if self.test(hidden) else hidden


def recurrent_graph(test, folder):
    return Graph(Recurs(test), [torch.randn(6, 2, 4)], {"x": ("length", "rows", 4)}, folder)


def test_a_branch_on_a_size_after_an_rnn_is_a_guard(tmp_path):
    graph = recurrent_graph(lambda h: h.shape[0] * h.shape[2] == 54, tmp_path)
    assert not graph.claims(torch.randn(9, 2, 4))
    for length, rows in [(1, 1), (8, 3), (30, 1)]:
        graph.check(torch.randn(length, rows, 4))


@needs_both
@pytest.mark.parametrize("asks", [torch.jit.is_tracing, lambda: torch.onnx.is_in_onnx_export()])
def test_the_second_exporter_sees_a_branch_that_hides_from_traces(tmp_path, asks):
    with pytest.raises(Untunable, match="branches on the values"):
        recurrent_graph(lambda h: not asks() and h.max() > 9, tmp_path)


@pytest.mark.parametrize("way", ["traced", "scripted", pytest.param("program", marks=needs_both)])
def test_adaptive_pooling_is_right_at_every_size_that_is_claimed(tmp_path, way):
    module = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d((3, 2))).eval()
    module = torch.jit.script(module) if way == "scripted" else module
    dims = {"x": (1, 1, "height", "width")}
    graph = Graph(module, [torch.randn(1, 1, 6, 8)], dims, tmp_path, trace=way == "traced")
    images = [torch.randn(1, 1, height, width) for height in range(1, 14) for width in (1, 8, 9)]
    for image in images:
        if way != "program" or graph.claims(image):
            graph.check(image)


class Features(nn.ModuleDict):
    wanted: dict[str, str]

    def __init__(self):
        super().__init__({name: nn.Linear(4, 4) for name in ("low", "middle", "high")})
        self.wanted = {"low": "aux", "high": "out"}

    def forward(self, x):
        found = OrderedDict()
        for name, layer in self.items():
            x = layer(x)
            if name in self.wanted:
                found[self.wanted[name]] = x
        return found


class Segments(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = Features()

    def forward(self, x):
        features = self.features(x)
        result = {"out": features["out"]}
        result["out"] = result["out"].relu()
        if "aux" in features:
            result["aux"] = features["aux"] if x.shape[0] < 4 else -features["aux"]
        return result


class Overwrites(Segments):
    def forward(self, x):
        result = self.features(x)
        if x.shape[0] >= 4:
            result["out"] = x
        return result


def scripted_graph(module, folder):
    return Graph(torch.jit.script(module.eval()), [torch.randn(2, 4)], {"x": ("batch", 4)}, folder)


def test_torchscript_may_build_dicts_and_keeps_its_branches(tmp_path):
    graph = scripted_graph(Segments(), tmp_path)
    for rows in (1, 3, 4):
        graph.check(torch.randn(rows, 4))


def test_a_dict_that_a_branch_writes_to_is_refused(tmp_path):
    with pytest.raises(Untunable, match="dict"):
        scripted_graph(Overwrites(), tmp_path)


class Encodes(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(4))
        self.encoder.norm.bias.normal_()

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_blanks_padding_only_where_the_original_does(tmp_path):
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    dims = {"x": ("batch", "length", 4), "padding": ("batch", "length")}
    graph = Graph(Encodes(), [torch.randn(2, 5, 4), padding], dims, tmp_path, trace=False)
    for mask in (padding, padding.flip(1), padding & False, padding[1:, :4]):
        graph.check(torch.randn(*mask.shape, 4), mask)
