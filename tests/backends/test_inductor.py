"""What the inductor backend makes of a program. The packages themselves run in tests/gpu."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from backends.programs import Encoder, order_for, texts
from servetune.backends.inductor.lowering import EIGHT, HALF, Lowered
from servetune.backends.inductor.packing import Packing, Seats, rooms
from servetune.backends.inductor.study import Study
from servetune.errors import ServeTuneError
from support import zoo

MODERN = {"local_attention": 8, "global_attn_every_n_layers": 2}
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


def lowered(module, calls, folder, precision, varying=(0,)):
    study = Study(order_for(module, calls, folder, precision, varying))
    return Lowered(study.program, study.choices())


@pytest.mark.parametrize(("kind", "config"), [("bert", {}), ("modernbert", MODERN)])
def test_packed_rows_give_the_originals_answers(tmp_path, kind, config):
    module = Encoder(kind, **config)
    study = Study(order_for(module, texts(), tmp_path, mask=1))
    assert study.packing() == Packing(mask=1, fillers={0: 0})
    ids, mask = texts(8, batch=9)[-1]
    with torch.no_grad():
        (expected,) = module(ids, mask)
    for choices, tolerance in (({}, 1e-4), (study.choices(), 0.03)):
        (found,) = Lowered(study.program, choices, 1).answer((ids, mask), int(mask.sum()))
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("unused", [False, True])
def test_outputs_at_padding_are_dropped_only_if_they_are_declared_unused(tmp_path, unused):
    module = Encoder("bert", every=True)
    study = Study(order_for(module, texts(), tmp_path, mask=1, padding_unused=unused))
    assert (study.packing() is not None) == unused


def test_a_model_that_reads_its_padding_is_not_packed(tmp_path):
    class Reads(zoo.LengthMatters):
        def forward(self, ids, mask):
            return (super().forward(ids, mask)["logits"],)

    assert Study(order_for(Reads(), texts(), tmp_path, mask=1)).packing() is None


@given(st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1), st.floats(0, 1))
def test_real_positions_always_come_back_and_no_other_holds_their_values(mask, spare):
    mask = torch.tensor(mask)
    room = max(1, int(mask.sum()) + int(spare * (~mask).sum()))
    values = torch.arange(1.0, mask.numel() + 1).reshape(*mask.shape, 1)
    seats = Seats(mask, torch.arange(room))
    back = seats.unpack(seats.pack(values))
    assert back[mask].equal(values[mask]) and ((back == values) | (back == 0)).all()
    assert int(back.count_nonzero()) == room


@given(st.lists(st.integers(1, 200), min_size=1, max_size=40))
def test_a_call_gets_the_least_room_that_holds_it(lengths):
    mask = torch.from_numpy(np.arange(200) < np.array(lengths)[:, None]).long()
    offered = rooms(mask.numel())
    room = offered[Packing(mask=0, fillers={}).way([mask])]
    assert room == min(each for each in offered if each >= sum(lengths))


def test_padding_of_another_kind_than_the_proofs_is_computed():
    ids, mask = zoo.tokens(torch.Generator(), length=20, batch=16, pad_to=100)
    packing = Packing(mask=1, fillers={0: 1})
    assert packing.way([ids + 1 - mask, mask]) > 0
    assert packing.way([ids + 5, mask]) == packing.way([ids.flip(1), mask.flip(1)]) == 0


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


def test_a_product_that_would_overflow_stays_in_fp32(tmp_path):
    module, calls = Layers(gain=1e5), rows()
    half = lowered(module, calls, tmp_path, "fp16")
    assert [choice.dtype for choice in half.choices.values()] == [HALF, torch.float32]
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
