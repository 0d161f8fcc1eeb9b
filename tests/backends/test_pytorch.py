"""The private copy of a module. Its CUDA graphs are tested in tests/gpu."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from servetune.backends.pytorch.engine import Description, PrivateCopy
from servetune.backends.runner import OTHER_RESULT, Declined
from servetune.errors import ServeTuneError
from servetune.model import structure
from servetune.model.callee import callee_of
from servetune.model.watch import Watch
from servetune.traffic.signature import Signature
from servetune.tuning.original.module import Original
from servetune.tuning.original.tables import table_sizes
from support import zoo
from support.generators import t5

CPU = torch.device("cpu")
X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((16,), 0.1))

    def forward(self, x):
        return x - self.mean


class FromBuffer(zoo.Classifier):
    def __init__(self):
        super().__init__()
        self.body.insert(0, Centre())


class FromCode(zoo.Classifier):
    def forward(self, x):
        return super().forward(x + torch.ones(16))


def copy_of(module, precision="fp16", watch=None):
    arguments = structure.describe(structure.flatten_call((X,), {}, []))
    result = structure.flatten(module(X), outputs := [])
    route = SimpleNamespace(
        signature=Signature(module="", arguments=arguments, names=("x",), autocast=None),
        outputs=SimpleNamespace(
            dtypes=["float32"] * len(outputs), rules=[], structure=structure.structure_id(result)
        ),
    )
    callee = callee_of(route, module, CPU, watch)
    return PrivateCopy(Description(precision=precision, profiles=()), CPU, callee)


@pytest.mark.parametrize("kind", [zoo.Classifier, FromBuffer, FromCode, zoo.Traced])
def test_it_answers_in_the_originals_dtype_and_leaves_the_original_as_it_was(kind):
    module = kind().eval()
    module = module.finished() if hasattr(module, "finished") else module
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    engine = copy_of(module)
    (found,) = engine.run([X])
    torch.testing.assert_close(found, module(X), atol=0.02, rtol=0)
    assert {weight.dtype for weight in engine._module.parameters()} == {torch.float16}
    assert (engine._autocast is not None) == (kind is FromCode)
    torch.testing.assert_close(dict(module.state_dict()), before, atol=0, rtol=0)


@pytest.mark.parametrize("keys", [1, 4])
def test_attention_is_unchanged_whether_or_not_its_mask_tells_keys_apart(keys):
    class Attends(zoo.Classifier):
        def forward(self, x):
            mask, x = (x[:, :keys] > 0).expand(4, 4), self.body(x)[None, None]
            return nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    module = Attends()
    torch.testing.assert_close(copy_of(module, "fp32").run([X])[0], module(X))


def test_in_fp32_it_shares_no_weight():
    module = zoo.make("Classifier")
    engine, expected = copy_of(module, "fp32"), module(X)
    module.classifier.weight.data.zero_()
    assert engine.run([X])[0].equal(expected)


def test_a_module_that_a_request_has_changed_is_not_copied(monkeypatch):
    monkeypatch.setattr("servetune.model.callee._PAUSE", 0)
    module = zoo.make("Classifier")
    watch, bias = Watch(module), module.classifier.bias
    module.classifier.bias = nn.Parameter(bias + 1)
    with pytest.raises(ServeTuneError, match="never as it was loaded"):
        copy_of(module, watch=watch)
    module.classifier.bias = bias
    assert copy_of(module, "fp32", watch).run([X])[0].equal(module(X))


def test_a_result_whose_flag_or_shape_depends_on_the_values_is_turned_away():
    class Flags(zoo.Classifier):
        def forward(self, x):
            return {"y": super().forward(x), "alert": bool(x.max() > 9)}

    class Selects(zoo.Classifier):
        def forward(self, x):
            return super().forward(x)[x[:, 0] > 9]

    for kind in (Flags, Selects):
        binding = copy_of(kind()).bind([buffer := X.clone()], None)
        binding.enqueue(None)
        buffer[0, 0] = 10
        with pytest.raises(Declined, match=OTHER_RESULT):
            binding.enqueue(None)


def test_a_cache_that_would_grow_in_the_copy_refuses_it():
    class Caches(zoo.Classifier):
        tables = (torch.zeros(0, 1),)

        def forward(self, x):
            if len(self.tables[0]) < len(x):
                self.tables = (torch.ones(len(x), 1),)
            return super().forward(x) * self.tables[0][: len(x)]

    engine = copy_of(Caches())
    engine.bind([X[:2]], None)
    with pytest.raises(ServeTuneError, match="grows a cache"):
        engine.bind([X.repeat(2, 1)], None)


def test_weights_that_are_computed_for_each_call_are_no_cache():
    class Recurs(zoo.Classifier):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(16, 16)
            nn.utils.weight_norm(self.classifier)

        def forward(self, x):
            return super().forward(self.rnn(x)[0])

    module = Recurs()
    torch.testing.assert_close(copy_of(module, "fp32").bind([X], None).outputs[0], module(X))


def test_a_forward_that_holds_on_to_the_original_is_not_copied():
    module = zoo.make("Classifier")
    module.forward = torch.no_grad()(module.forward)
    with pytest.raises(ServeTuneError, match="would call the original"):
        copy_of(module)


def test_only_an_input_that_indexes_a_table_as_a_whole_gets_its_limits():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = nn.Embedding(3, 2), nn.Embedding(50, 2)

        def forward(self, columns, ids):
            return self.small(columns[:, 0]) + self.large(columns[:, 1]) + self.large(ids.flatten())

    inputs = torch.tensor([[1, 40], [2, 7]]), torch.tensor([[4], [5]])
    arguments = structure.describe(structure.flatten_call(inputs, {}, []))
    signature = Signature(module="", arguments=arguments, names=("columns", "ids"), autocast=None)
    assert table_sizes(Original(Tables(), signature, CPU), inputs) == {"ids": 50}


@pytest.mark.parametrize("bound", [64504.0, torch.tensor(64504.0)])
def test_an_overflow_that_the_module_clamps_away_still_shows(bound):
    class Clamps(zoo.Classifier):
        def forward(self, x):
            large = 300 * (300 * self.body(x))
            if large.dtype == torch.float16:  # as T5 and BART do
                large = torch.clamp(large, min=-bound, max=bound)
            return large / 1000

    engine = copy_of(Clamps().eval())
    assert not engine.run([100 * X])[0].isfinite().all()


def test_layers_that_transformers_keeps_in_32_bits_stay_so():
    class Translates(nn.Module):
        def __init__(self):
            super().__init__()
            self.t5 = t5().model

        def forward(self, x):
            return self.t5.encoder(inputs_embeds=x.repeat(1, 2)[None]).last_hidden_state

    module = Translates()
    engine = copy_of(module)
    torch.testing.assert_close(engine.run([X])[0], module(X), atol=0.02, rtol=0)
    wide = {n.split(".")[-2] for n, w in engine._module.named_parameters() if w.itemsize == 4}
    assert wide == {"wo"} and engine._autocast is None
