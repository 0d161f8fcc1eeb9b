"""The exporter of old stacks: it is right wherever it claims to be, or refuses."""

import itertools
import math
import warnings

import pytest
import torch
import transformers
from torch import nn

from servetune.backends.onnx.session import Session
from servetune.errors import Untunable
from servetune.model import structure
from servetune.traffic.envelope import Envelope
from servetune.traffic.layout import Box, Layout
from servetune.traffic.signature import Signature
from servetune.tuning.original.export import Specialized, export
from servetune.tuning.original.module import Original
from servetune.versions import TRY_NEWER_TORCH
from support import zoo
from support.rig import candidates, only

LAYOUT = Layout(inputs={"x": ("batch", "length", 4)})
SIZES = set(itertools.product((1, 2, 3), range(1, 49)))


class Steered(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.layer, self.code = nn.Linear(4, 6), code
        self.conv, self.attention = nn.Conv1d(6, 6, 1, 2), nn.MultiheadAttention(6, 2)

    def forward(self, x):
        return self.code(self, self.layer(x))


def exported(code, folder):
    """The module, its graph, and the sizes that the export claims to hold for."""
    module, example = Steered(code).eval(), [torch.randn(2, 12, 4)]
    arguments = structure.describe(structure.flatten_call(tuple(example), {}, []))
    signature = Signature(module="m", arguments=arguments, names=("x",))
    original = Original(module, signature, torch.device("cpu"))
    original.prove_pure([example])
    bounds, conditions = export(original, LAYOUT, example, folder / "model.onnx")
    low, high = zip(*bounds.values())
    envelope = Envelope(layout=LAYOUT, boxes=(Box(low, low, high),), conditions=conditions)
    claimed = {sizes for sizes in SIZES if envelope.admits(LAYOUT.shapes(sizes))}
    return module, Session(folder / "model.onnx", 1), claimed


def negated_if(test):
    return lambda _, h: -h if test(h) else h


def assigns(_, h):
    h[:, 0] += 1
    h[:, -1] = 2
    return h


def attends(module, h):
    h = h.transpose(0, 1)
    return module.attention(h, h, h, need_weights=False)[0].transpose(0, 1)


def counts_on(_, h):
    length = h.shape[1] + 0
    length += 3
    return -h if length == 40 else h


BY_SIZE = {
    "equal": (negated_if(lambda h: h.shape[1] == 37), lambda b, n: n != 37),
    "greater": (negated_if(lambda h: h.size(1) > 40), lambda b, n: n <= 40),
    "remainder": (negated_if(lambda h: h.shape[1] % 5), lambda b, n: n % 5),
    "quotient": (negated_if(lambda h: h.shape[1] // 8 == 4), lambda b, n: n // 8 != 4),
    "one row": (negated_if(lambda h: h.shape[0] == 1 and h.shape[1] == 37), lambda b, n: b > 1),
    "product": (negated_if(lambda h: h[..., 0].numel() == 37), lambda b, n: b * n != 37),
    "reshaped": (negated_if(lambda h: h.flatten(1).shape[1] == 222), lambda b, n: n != 37),
    "among": (negated_if(lambda h: h.shape[1] in (5, 37)), lambda b, n: n not in (5, 37)),
    "in place": (counts_on, lambda b, n: n != 37),
    "strided": (
        lambda m, h: -h if m.conv(h.transpose(1, 2)).shape[2] == 19 else h,
        lambda b, n: n not in (37, 38),
    ),
    "constant size": (lambda _, h: h / math.sqrt(h.shape[-1]), lambda b, n: True),
    "constant loop": (lambda _, h: sum(h[..., i] for i in range(h.shape[2])), lambda b, n: True),
    "constant parts": (lambda _, h: torch.mul(*h.chunk(2, -1)), lambda b, n: True),
    "constant tensor": (lambda _, h: h * torch.tensor(3.0), lambda b, n: True),
    "size as an argument": (
        lambda _, h: h.view(h.shape[0] * h.shape[1], -1).narrow(0, 0, h.shape[1]),
        lambda b, n: True,
    ),
    "size in a slice": (lambda _, h: h + torch.arange(99)[: h.shape[1], None], lambda b, n: True),
    "data": (lambda _, h: h + h.data, lambda b, n: True),
    "assignments": (assigns, lambda b, n: True),
    "attention": (attends, lambda b, n: True),
    "scaled attention": (
        lambda _, h: nn.functional.scaled_dot_product_attention(*[h[:, None]] * 3, scale=0.3),
        lambda b, n: True,
    ),
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_a_branch_on_a_size_becomes_a_condition(tmp_path, name):
    code, is_alike = BY_SIZE[name]
    module, session, claimed = exported(code, tmp_path)
    alike = {sizes for sizes in SIZES if is_alike(*sizes)}
    assert {sizes for sizes in alike if sizes[1] > 2} <= claimed <= alike
    for sizes in claimed:
        x = torch.randn(*sizes, 4)
        with torch.no_grad():
            torch.testing.assert_close(torch.from_numpy(session.run([x.numpy()])[0]), module(x))


@pytest.mark.parametrize(
    ("code", "axis"),
    [
        (negated_if(lambda h: int(h.shape[0]) == 3), "batch"),
        (negated_if(lambda h: len(h) == 3), "batch"),
        (negated_if(lambda h: h.shape[1] in {5, 37}), "length"),
        (lambda _, h: h * {37: 2.0}.get(h.shape[1], 1.0), "length"),
        (negated_if(lambda h: len(h.unbind(1)) == 37), "length"),
        (negated_if(lambda h: len(h.split(8, 1)) == 5), "length"),
        (negated_if(lambda h: h[0].stride(0) * h[0].nbytes == 37), "length"),
        (negated_if(lambda h: h.shape[1] / 2 == 18.5), "length"),
        (lambda _, h: sum(h[:, i] for i in range(h.shape[1])), "length"),
        (lambda _, h: sum(row for row in h), "batch"),
        (lambda _, h: h / math.sqrt(h.shape[1]), "length"),
        (lambda _, h: h * torch.tensor([h.shape[1]]), "length"),
        (lambda _, h: h * ([1.0] * 37 + [2.0] * 20)[h.shape[1]], "length"),
    ],
)
def test_a_size_that_python_counts_with_is_fixed(tmp_path, code, axis):
    with pytest.raises(Specialized) as raised:
        exported(code, tmp_path)
    assert raised.value.axes == {axis}


def through_a_buffer(h):
    peaks = torch.zeros(2)
    peaks[0] = h.max()
    return peaks.sum() > 100


@pytest.mark.parametrize(
    "test",
    [
        lambda h: h.max() > 100,
        lambda h: h.max().item() > 100,
        lambda h: float(h.max()) > 100,
        lambda h: h.data.max() > 100,
        lambda h: max(h[0, 0].tolist()) > 100,
        lambda h: h.detach().numpy().max() > 100,
        lambda h: torch.equal(h, -h),
        lambda h: h.allclose(-h),
        lambda h: 100 in h,
        lambda h: len(range(h.max().long())) > 100,
        lambda h: torch.tensor([h.max()]).sum() > 100,
        lambda h: torch.ones(1)[h.max() > 100].numel(),
        lambda h: h[h > 100].shape[0] > 0,
        lambda h: len(h.nonzero()) == 0,
        through_a_buffer,
    ],
)
def test_a_branch_on_a_value_is_refused_with_its_line(tmp_path, test):
    with pytest.raises(Untunable, match="would freeze") as raised:
        exported(negated_if(test), tmp_path)
    assert raised.value.refusal.where.startswith("test_tracing.py:")
    assert not list(tmp_path.iterdir())


def clamps_a_view(_, h):
    h[:, 0].clamp_(max=100)
    return h


def catches(_, h):
    try:
        return h.transpose(1, 2).view(2, -1)
    except RuntimeError:
        return h


def warns(_, h):
    warnings.warn("Something new is frozen. More", torch.jit.TracerWarning, stacklevel=1)
    return h


@pytest.mark.filterwarnings("ignore:Something new")
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (clamps_a_view, "in place through a view"),
        (catches, "catches an operator's error"),
        (warns, "Something new is frozen"),
        (lambda _, h: (h, h.shape[1]), "returns a Python number"),
        (lambda _, h: h + (torch.rand(()) > 1 - 1e-7), "random numbers"),
    ],
)
def test_what_else_a_trace_would_lose_is_refused(tmp_path, code, reason):
    before = dict(vars(torch.Tensor))
    with pytest.raises(Untunable, match=reason):
        exported(code, tmp_path)
    assert all(vars(torch.Tensor)[name] is before[name] for name in ("__len__", "__iter__"))
    assert "__bool__" not in vars(torch.Tensor)


class OddAt37(zoo.Text):
    def forward(self, ids, mask):
        logits = super().forward(ids, mask)["logits"]
        return -logits if ids.shape[1] == 37 else logits


def test_a_worker_leaves_to_the_original_a_length_that_no_sample_had(rig, monkeypatch):
    monkeypatch.setattr(zoo, "OddAt37", OddAt37, raising=False)
    worker = rig("OddAt37")
    engine = worker.tune()["engine"]["id"]
    assert [worker.check(length=n) for n in (36, 37, 38)] == [engine, "original", engine]


class ByLength(zoo.Text):
    def forward(self, ids, mask):
        return super().forward(ids, mask)["logits"] / math.sqrt(ids.shape[1])


def test_the_status_names_a_fixed_axis_and_what_might_free_it(rig, monkeypatch):
    monkeypatch.setattr(zoo, "ByLength", ByLength, raising=False)
    worker = rig("ByLength")
    status = worker.tune(length=12)
    assert [worker.check(length=n) for n in (12, 13)] == [status["engine"]["id"], "original"]
    assert any(TRY_NEWER_TORCH in event["what"] for event in status["events"])


@pytest.mark.parametrize(("family", "attention"), [("DistilBert", "sdpa"), ("Bert", "eager")])
def test_transformers_are_tuned_for_any_length_and_batch(rig, monkeypatch, family, attention):
    def make():
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size" if family == "Bert" else "hidden_dim": 64}
        config = getattr(transformers, f"{family}Config")(
            vocab_size=100, initializer_range=0.3, attn_implementation=attention, **sizes
        )
        return getattr(transformers, f"{family}ForSequenceClassification")(config)

    monkeypatch.setattr(zoo, family, make, raising=False)
    only(monkeypatch, "fp32")
    worker = rig(family, backends=["onnxruntime"])
    status = worker.tune()
    assert candidates(status)["fp32"]["verdict"] == "pass"
    shapes = [{"length": 2}, {"length": 37}, {"length": 9, "pad_to": 20}, {"batch": 5}]
    assert {worker.check(**shape) for shape in shapes} == {status["engine"]["id"]}
