"""What the inductor backend makes of a program. The packages themselves run in tests/gpu."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from backends.programs import Encoder, order_for, texts
from servetune.backends.inductor.backend import BACKEND
from servetune.backends.inductor.lowering import Lowered
from servetune.backends.inductor.packing import Packing, Seats, rooms
from servetune.backends.inductor.packing_proof import find_packing
from servetune.backends.inductor.products import (
    EIGHT,
    HALF,
    Choice,
    quick_gelu,
    unfolded,
    unfolded_conv1d,
)
from servetune.backends.inductor.program import hides_nothing
from servetune.backends.inductor.study import Study
from servetune.errors import ServeTuneError
from servetune.tuning.trial import Trial, run_trial
from support import zoo

MODERN = {"local_attention": 128, "global_attn_every_n_layers": 2}
MODERN |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1)


def rows(count=4, width=16):
    draw = torch.Generator().manual_seed(0)
    return [(torch.randn(8, width, generator=draw),) for _ in range(count)]


class Layers(nn.Module):
    def __init__(self, after=lambda y: y, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 16)
        self.after, self.gain = after, gain

    def forward(self, x):
        return (self.after(self.second(self.gain * self.first(x).relu()) / self.gain),)


class Pixels(Encoder):
    def forward(self, pixels):
        return (self.model(pixels).last_hidden_state,)


def lowered(module, calls, folder, precision, varying=(0,)):
    study = Study(order_for(module, calls, folder, precision, varying))
    return Lowered(study.program, study.choices())


def packed(module, folder, **more):
    order = order_for(module, texts(), folder, mask=1, **more)
    study = Study(order)
    return study, find_packing(study.program, study.batches, order)


@pytest.mark.parametrize(("kind", "config", "by_row"), [("bert", {}, 2), ("modernbert", MODERN, 1)])
def test_packed_rows_give_the_originals_answers(tmp_path, kind, config, by_row):
    """ModernBERT's second layer has a window, which is longer than any of the samples."""
    module = Encoder(kind, **config)
    study, packing = packed(module, tmp_path)
    assert (packing.fillers, len(packing.by_row)) == ({0: 0}, by_row)
    ids, mask = texts(8, batch=9)[-1]
    with torch.no_grad():
        (expected,) = module(ids, mask)
    for choices, tolerance in (({}, 1e-4), (study.choices(), 0.03)):
        lowered = Lowered(study.program, choices, packing.but(by_row=()))
        (found,) = lowered.answer((ids, mask), int(mask.sum()))
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    assert lowered.answer((ids.clamp(5), mask), mask.numel())[0].isnan().all()


@pytest.mark.parametrize("unused", [False, True])
def test_outputs_at_padding_are_dropped_only_if_they_are_declared_unused(tmp_path, unused):
    _, packing = packed(Encoder("bert", every=True), tmp_path, padding_unused=unused)
    assert (packing is not None) == unused


def test_a_model_that_reads_its_padding_is_not_packed(tmp_path):
    class Reads(zoo.LengthMatters):
        def forward(self, ids, mask):
            return (super().forward(ids, mask)["logits"],)

    assert packed(Reads(), tmp_path)[1] is None


@given(st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1), st.floats(0, 1))
def test_real_positions_come_back_and_padding_is_zero(mask, spare):
    mask = torch.tensor(mask)
    room = max(1, int(mask.sum()) + int(spare * (~mask).sum()))
    values = torch.arange(1.0, mask.numel() + 1).reshape(*mask.shape, 1)
    seats = Seats(mask, torch.arange(room))
    assert seats.unpack(seats.pack(values)).equal(values * mask[..., None])


@given(st.lists(st.integers(1, 200), min_size=1, max_size=40))
def test_a_call_gets_the_least_room_that_holds_it(lengths):
    mask = torch.from_numpy(np.arange(200) < np.array(lengths)[:, None]).long()
    offered = rooms(mask.numel())
    room = offered[Packing(mask=0, fillers={}).way([mask])]
    assert room == min(each for each in offered if each >= sum(lengths))


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(1, 2), st.booleans())
def test_an_unfolded_convolution_is_the_same(width, stride, padding, dilation, grouped):
    torch.manual_seed(0)
    groups = 1 + grouped
    tensors = torch.randn(2, 4, 11), torch.randn(6, 4 // groups, width), torch.randn(6)
    arguments = *tensors, [stride], [padding], [dilation], groups
    torch.testing.assert_close(unfolded_conv1d(*arguments), torch.conv1d(*arguments))


def test_a_vision_transformer_needs_no_convolution_and_no_mask(tmp_path):
    module, calls = Pixels("vit", image_size=20, patch_size=8), [(torch.rand(2, 3, 20, 20),)]
    program = Study(order_for(module, calls, tmp_path, varying=(0,))).program
    first, _, attention, *_ = (product.nodes[0] for product in program.products)
    assert unfolded(first, program)
    assert len(attention.args) < 4 or hides_nothing(attention.args[3])
    found = Lowered(program, {first.name: Choice(unfolded=True)}).answer(calls[0])
    torch.testing.assert_close(found, module(*calls[0]), atol=1e-4, rtol=0)


def test_an_activation_that_would_saturate_fp8_shows_as_nan(tmp_path):
    module, calls = Layers(), rows()
    small = lowered(module, calls, tmp_path, "fp8")
    assert sum(weight.dtype == EIGHT for weight in small.weights.values()) == 2
    (x,) = rows(5)[-1]
    torch.testing.assert_close(small.answer([x]), module(x), atol=0.1, rtol=0)
    x[3] *= 100
    assert small.answer([x])[0].isnan().any(1).tolist() == [row == 3 for row in range(8)]


@pytest.mark.parametrize("after", [lambda y: y.argmax(1), torch.nan_to_num, lambda y: y * (y > 0)])
def test_there_is_no_fp8_where_nan_could_be_hidden(tmp_path, after):
    with pytest.raises(ServeTuneError, match="guarded in FP8"):
        lowered(Layers(after), rows(), tmp_path, "fp8")


@pytest.mark.parametrize("offset", [0, 1e5])
def test_with_fp8_the_residual_stream_has_16_bits_unless_it_would_overflow(tmp_path, offset):
    module, calls = Pixels("vit", image_size=16, patch_size=8), [(torch.rand(2, 3, 16, 16),)]
    module.model.embeddings.position_embeddings.data[..., 0] += offset
    study = Study(order_for(module, calls, tmp_path, "fp8", varying=(0,)))
    choices = study.choices()
    layers = [choices[product.name] for product in study.program.products if product.is_layer]
    assert [layer.peak is not None for layer in layers[:4]] == [True, False, True, True]
    assert [layer.half_stream for layer in layers[:4]] == [not offset, False, not offset, False]
    (found,), (expected,) = Lowered(study.program, choices).answer(calls[0]), module(*calls[0])
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_the_quick_gelu_is_as_near_as_the_one_with_tanh():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-6e4, 6e4])])
    assert (quick_gelu(x) - nn.functional.gelu(x)).abs().max() < 0.0005
    assert not quick_gelu(torch.tensor([-torch.inf, torch.inf, torch.nan])).isfinite().any()


def test_a_product_that_would_overflow_stays_in_fp32(tmp_path):
    module, calls = Layers(gain=1e5), rows()
    half = lowered(module, calls, tmp_path, "fp16")
    assert [half.weights[f"{name}.matrix"].dtype for name in ("linear", "linear_1")] == [
        HALF,
        torch.float32,
    ]
    torch.testing.assert_close(half.answer(calls[0]), module(*calls[0]), atol=0.01, rtol=0)


def test_the_layer_that_fp8_harms_most_is_ranked_first_and_can_be_spared(tmp_path):
    module = Layers()
    module.first.bias.data += 50  # the second layer must then tell large inputs apart
    module.second.weight.data -= module.second.weight.data.mean(1, keepdim=True)
    order = order_for(module, rows(), tmp_path, "fp8", (0,))
    first, second = Study(order).most_sensitive(10)
    assert (first, second) == ("linear_1", "linear")
    choices = Study(order.but(recipe=order.recipe._replace(keep_float=(first,)))).choices()
    assert choices[first].peak is None and choices[second].peak


def test_writes_in_place_and_convolutions_keep_their_meaning(tmp_path):
    class Writes(zoo.Image):
        def forward(self, pixels):
            features = self.features[0](pixels)
            features[:, :4] *= -2
            return (self.fc(self.features[2](features.relu_()).mean((2, 3))),)

    module, calls = Writes(), [(torch.rand(2, 3, 12, 14),)]
    half = lowered(module, calls, tmp_path, "fp16", (0, 2, 3))
    pixels = torch.rand(3, 3, 9, 20)
    torch.testing.assert_close(half.answer([pixels]), module(pixels), atol=2e-3, rtol=0)


class ReadsOne(nn.Module):
    def __init__(self, index, also=lambda hidden: 0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.norm, self.index, self.also = nn.LayerNorm(16), index, also

    def forward(self, x):
        mixed = self.first(x).cumsum(1) * x[:, :1]
        hidden = self.norm(mixed + self.second(mixed).relu()).float()
        return (hidden[:, self.index, :] + self.also(hidden),)


@pytest.mark.parametrize(
    ("module", "positions"),
    [*((ReadsOne(index), 1) for index in (0, 1, -1, -2)), (ReadsOne(0, lambda h: h.mean(1)), 5)],
)
def test_only_the_position_that_is_read_gets_the_last_layers(tmp_path, module, positions):
    program = Study(order_for(module, [(torch.rand(3, 5, 16),)], tmp_path)).program
    assert [program.seen[product.input].shape[1] for product in program.products] == [5, positions]
    x = torch.rand(2, 7, 16)
    torch.testing.assert_close(Lowered(program, {}).answer([x]), module(x))


@pytest.mark.slow
def test_a_package_is_compiled_and_takes_another_shape(tmp_path):
    module = Layers()
    order = order_for(module, rows(), tmp_path, varying=(0,))
    run_trial(Trial(backend="inductor", order=order))
    (x,) = rows()[0]
    (found,) = BACKEND.load(order.engine, "cpu", 1)._compute([x[:5]], 0)
    torch.testing.assert_close(found, module(x[:5])[0], atol=0.01, rtol=0)
