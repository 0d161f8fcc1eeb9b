"""The calls that an engine takes, and those that it leaves to the original."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from servetune.traffic.drift import OUTSIDE_PROFILES, OUTSIDE_RANGE
from support import zoo
from support.rig import Rig, candidates


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    worker = Rig(folder / "worker0", "Bert", home=folder / "home")
    worker.tune()
    yield worker
    worker.close()


def test_shapes_outside_the_traffic_get_the_right_answer(bert):
    assert bert.check(length=3) != "original"
    assert bert.check(length=48) != "original"
    assert bert.check(batch=9) == "original"
    bert.step()
    assert bert.status()["fallbacks"][OUTSIDE_PROFILES] >= 1


def test_an_engine_built_from_single_rows_answers_a_batch(bert):
    assert bert.check(batch=5) != "original"


def test_keywords_in_any_order_get_the_originals_kind_of_output(bert):
    _, kwargs = bert.make_call()
    backwards = transformers.BatchEncoding(dict(reversed(kwargs.items())))
    assert bert.check(((), dict(backwards))) != "original"
    output = bert.call(**backwards)
    assert isinstance(output, transformers.modeling_outputs.SequenceClassifierOutput)
    assert output.loss is None and output[0] is output.logits


def test_another_dtype_is_another_signature(bert):
    _, kwargs = bert.make_call()
    assert bert.check(((), {name: value.int() for name, value in kwargs.items()})) == "original"
    assert bert.check(((), kwargs)) != "original"


@pytest.mark.parametrize("token", [-5, 100])
def test_token_outside_its_table_gets_the_originals_error(bert, token):
    _, kwargs = bert.make_call()
    kwargs["input_ids"][0, 2] = token
    with pytest.raises(IndexError):
        bert.call(**kwargs)


def test_too_long_and_empty_calls_get_the_originals_error(bert):
    with pytest.raises(RuntimeError):
        bert.call(**bert.make_call(length=49)[1])
    empty = {name: value[:0] for name, value in bert.make_call()[1].items()}
    with pytest.raises(RuntimeError):
        bert.plain(**empty)
    with pytest.raises(RuntimeError):
        bert.call(**empty)


def test_invariant_6_outputs_belong_to_the_caller(bert):
    first = bert.call(**bert.make_call(length=12)[1]).logits
    kept = first.clone()
    bert.call(**bert.make_call(length=12)[1])
    assert bert.answered_by != "original" and torch.equal(first, kept)
    assert (first.dtype, first.device.type) == (torch.float32, "cpu")


def test_the_module_keeps_its_signature_and_copies_are_plain(bert):
    assert inspect.signature(bert.model.forward) == inspect.signature(bert.plain.forward)
    for twin in (copy.deepcopy(bert.model), pickle.loads(pickle.dumps(bert.model))):
        assert twin.forward.__self__ is twin


def test_calls_from_several_threads(bert):
    calls = [bert.make_call()[1] for _ in range(40)]

    def logits(module, kwargs):
        with torch.no_grad():
            return module(**kwargs).logits

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda kwargs: logits(bert.model, kwargs), calls))
    expected = [logits(bert.plain, kwargs) for kwargs in calls]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_gradients_are_the_originals_when_the_handler_asks_for_them(bert):
    _, kwargs = bert.make_call()
    bert.answered_by = "original"
    found, expected = (
        torch.autograd.grad(module(**kwargs).logits[0, 1], module.classifier.weight)
        for module in (bert.model, bert.plain)
    )
    assert bert.answered_by != "original"
    torch.testing.assert_close(found, expected)


def test_hooks_training_mode_and_bypass_go_to_the_original_while_they_last(bert):
    seen = []
    with bert.model.bert.pooler.register_forward_hook(lambda *_: seen.append(1)):
        assert bert.check() == "original" and seen
    bert.model.train()
    bert.call(**bert.make_call()[1])
    bert.model.eval()
    assert bert.answered_by == "original"
    answered = []
    with bert.tuner.board.request(answered.append, bypass=True):
        bert.check()
    assert not answered
    assert bert.check() != "original"


def test_nested_arguments_and_outputs(rig):
    worker = rig("Nested")
    route = worker.tune(700)["engine"]["routes"][0]
    assert route["call"] == "model(batch.features.0, batch.features.1, extra)"
    assert route["outputs"] == {"logits": "scores", "more.1.0": "exact"}
    assert worker.check() != "original"
    (batch, _), kwargs = worker.make_call()
    assert worker.check(((batch, 3.0), kwargs)) == "original"


def test_cases_7_and_14_images_with_bad_values_and_odd_strides(rig):
    worker = rig("Image", precisions=["int8"])
    for bad in (float("nan"), float("inf"), 1e30):
        (pixels,), _ = worker.make_call()
        pixels[0, 0, 0, 0] = bad
        worker.call(pixels)

    def is_clear(call):
        """Seeded classes touch, and a CPU without VNNI has only 7 bits to tell them apart."""
        first, second = worker.plain(*call[0])[0].topk(2).values
        return first - second > 0.1

    calls = filter(is_clear, iter(worker.make_call, None))
    assert worker.tune(1500, lambda: next(calls))["engine"]["label"] == "int8-balanced"
    (pixels,), _ = worker.make_call()
    permuted = pixels.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    assert worker.check(((permuted,), {}), tolerance=0.1) != "original"
    for bad in (float("nan"), 1000.0):
        pixels[0, 0, 0, 0] = bad
        assert worker.check(((pixels,), {})) == "original"
    worker.step()
    assert worker.status()["fallbacks"][OUTSIDE_RANGE] == 2


def test_two_clusters_get_a_profile_each(rig):
    worker = rig("Text")
    lengths = iter([14, 390, 16, 400, 18, 410] * 50)
    status = worker.tune(make=lambda: worker.make_call(length=next(lengths)))
    opts = [profile["ids"]["opt"][1] for profile in status["engine"]["routes"][0]["profiles"]]
    assert 16 in opts[:-1] and 400 in opts[:-1]
    assert "original" not in (worker.check(length=16), worker.check(length=400))


def test_a_branch_on_length_is_kept_as_a_guard(rig):
    worker = rig("BranchesOnLength")
    worker.tune()
    assert worker.check(length=40) != "original"
    assert worker.check(length=41) == "original"


def test_profiles_stop_at_the_models_minimum_length(rig):
    worker = rig("MinimumLength")
    wide = worker.tune()["engine"]["routes"][0]["profiles"][-1]
    assert 7 <= wide["wave"]["min"][1] <= 8
    assert worker.check(length=8) != "original"
    with pytest.raises(RuntimeError):
        worker.call(torch.zeros(1, 6))


def test_a_computed_index_outside_its_table_gets_the_originals_error(rig):
    worker = rig("ShiftedIds")
    worker.tune()
    (ids, mask), _ = worker.make_call()
    ids[0, 0] = 7
    with pytest.raises(IndexError):
        worker.call(ids, mask)


@pytest.mark.parametrize("model", ["Scripted", "Traced"])
def test_torchscript_is_tuned_with_its_branches(rig, model):
    worker = rig(model)
    worker.tune()
    assert "original" not in {worker.check(batch=1 + index % 3) for index in range(8)}


def test_autocast_is_part_of_the_signature(rig):
    worker = rig("Classifier")
    with torch.autocast("cpu", torch.bfloat16):
        worker.send(1400)
    worker.build()
    with torch.autocast("cpu", torch.bfloat16):
        assert worker.check(tolerance=0.1) != "original"
    assert worker.check() == "original"


def test_padding_is_cut_where_no_answer_depends_on_it(rig):
    worker = rig("Text")
    assert worker.tune(pad_to=150)["engine"]["label"] == "fp32+cut"
    assert "original" not in (worker.check(pad_to=150), worker.check(pad_to=150, batch=3))
    assert worker.check(length=150) != "original"
    (ids, mask), _ = worker.make_call(pad_to=150)
    assert worker.check(((ids.flip(1), mask.flip(1)), {})) != "original"


@pytest.mark.parametrize("model", ["LengthMatters", "Tagger"])
def test_padding_stays_where_an_output_would_change(rig, model):
    worker = rig(model)
    assert worker.tune(pad_to=64)["engine"]["label"] == "fp32"
    assert worker.check(pad_to=64) != "original"


def test_padding_declared_unused_is_cut_and_comes_back_as_zeros(rig):
    worker = rig("Tagger", padding_unused=True)
    assert worker.tune(pad_to=64)["engine"]["label"] == "fp32+cut"
    call, _ = worker.make_call(length=10, pad_to=64)
    logits = worker.call(*call)["logits"]
    torch.testing.assert_close(
        logits[:, :10], worker.plain(*call)["logits"][:, :10], atol=1e-3, rtol=1e-3
    )
    assert logits.shape == (1, 64, 3) and not logits[:, 10:].any()


def test_int8_that_ruins_the_boxes_is_refused_and_the_search_spares_that_layer(rig):
    worker = rig("Detector", precisions=["int8"])
    worker.send(1500)
    status = worker.build()
    found = candidates(status)
    assert found["int8-dynamic"]["verdict"] == "refuse"
    assert "boxes" in found["int8-dynamic"]["reason"]
    assert "keep" in status["engine"]["label"]
    assert next(label for label in found if "keep" in label).startswith("int8-smoothed")
    assert worker.check(tolerance=0.3) != "original"
    assert isinstance(worker.call(*worker.make_call()[0]), zoo.Found)


def test_an_engine_that_is_not_faster_is_not_adopted(rig):
    worker = rig("Classifier", min_speedup=1000, precisions=["fp32", "fp16"])
    worker.send()
    status = worker.build()
    assert status["engine"] is None and "1000 is needed" in status["why"]
    slow = {label: c["too_slow"] for label, c in candidates(status).items()}
    assert slow == {"fp32": True, "fp16": False, "fp32+parts": True}
    worker.send(300)
    assert not worker.jobs
