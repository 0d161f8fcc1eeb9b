"""`generate`, whose decoding steps an engine answers."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from servetune.model import generators
from servetune.model.decoding import DecodingStep
from servetune.model.stacked_step import StackedStep
from servetune.model.twins import Twin
from support.generators import TOKENS, bart, gpt2, llama, prompt, send, t5
from support.rig import Rig, candidates, only, timed


@pytest.fixture(scope="module", params=[gpt2, t5])
def generating(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generating")
    worker = Rig(folder / "worker0", request.param, home=folder / "home")
    send(worker)
    status = worker.build()
    assert status["state"] == "tuned", status["why"]
    send(worker, 4)
    worker.step()
    yield worker, request.param().model
    worker.close()


class Collects(hf.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


class StopsAtEven(hf.StoppingCriteria):
    def __call__(self, ids, scores, **_):
        return (ids[:, -1] % 2 == 0) & (ids.shape[1] > 5)


@pytest.mark.parametrize(
    ("rows", "options", "by_engine"),
    [
        (1, {}, True),
        (2, {}, True),
        (1, {"num_beams": 3}, True),
        (2, {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3}, True),
        (1, {"stopping_criteria": [StopsAtEven()]}, None),
        (1, {"output_scores": True}, True),
        (1, {"output_hidden_states": True}, False),
        (1, {"use_cache": False}, False),
    ],
)
def test_generate_behaves_as_before(generating, rows, options, by_engine):
    (worker, plain), found = generating, []
    given, worker.answered_by = prompt(worker, rows), None
    for model in (worker.holder.model, plain):
        torch.manual_seed(1)
        streamer = None if "num_beams" in options else Collects()
        more = TOKENS | options | {"return_dict_in_generate": True, "streamer": streamer}
        result = model.generate(**given, **more)
        found.append((list(result), result.sequences.tolist(), streamer and streamer.seen))
    assert found[0] == found[1]
    assert by_engine in (None, worker.answered_by is not None)


@pytest.fixture
def stacked(monkeypatch):
    """The step as a GPU gets it."""
    monkeypatch.setitem(generators._STEPS, "cpu", StackedStep)


@pytest.mark.parametrize(("make", "padded"), [(gpt2, 1), (llama, 1), (t5, 2), (bart, 1)])
def test_a_stacked_cache_is_padded_only_where_that_changes_nothing(rig, stacked, make, padded):
    worker, plain = rig(make), make().model
    for rows, options in (1, {}), (2, {}), (2, {"num_beams": 3}):
        more = {"min_new_tokens": 20, "max_new_tokens": 20, "output_logits": True} | options
        given = prompt(worker, rows) | more | {"return_dict_in_generate": True}
        found, expected = (model.generate(**given) for model in (worker.holder.model, plain))
        torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=1e-3)
    steps = [state for state in worker.tuner.states if state.signature.module == "model.generate"]
    assert sum(state.calls for state in steps) >= 50
    names = steps[0].signature.names
    caches = [names.index(name) for name in ("past", "cross") if name in names]
    lengths = [{shapes[index][2] for shapes in steps[0].counts} for index in caches]
    assert sum(seen <= {16, 32} for seen in lengths) == padded


def test_with_no_engine_the_models_own_call_answers_each_step(rig, stacked):
    """A padded cache rounds otherwise."""

    def holder():
        return SimpleNamespace(model=gpt2().model.bfloat16())

    worker, plain = rig(holder), holder().model
    for rows in (1, 2) * 3:
        given = prompt(worker, rows) | TOKENS | {"output_logits": True}
        found, expected = (
            model.generate(**given, return_dict_in_generate=True)
            for model in (worker.holder.model, plain)
        )
        torch.testing.assert_close(found.logits, expected.logits, atol=0, rtol=0)
    assert sum(state.calls for state in worker.tuner.states) >= 30


def test_a_cache_that_cannot_grow_leaves_the_step_to_the_model(generating, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    (worker, plain), given = generating, prompt(generating[0]) | TOKENS
    monkeypatch.setattr(DecodingStep, "_extended", fail)
    assert worker.holder.model.generate(**given).equal(plain.generate(**given))


def test_closing_during_the_first_step_leaves_nothing_on_the_encoder(rig, monkeypatch):
    worker = rig(t5)
    monkeypatch.setattr(DecodingStep, "fit_for", lambda *_: worker.tuner.roots[0].remove() or dict)
    send(worker, 1)
    assert "forward" not in vars(worker.holder.model.encoder)


def test_a_part_inside_an_intercepted_encoder_is_reached(rig):
    worker, called = rig(t5), []
    send(worker, 1)

    def around(path, forward, *args, **kwargs):
        called.append(path)
        return forward(*args, **kwargs)

    given = prompt(worker)
    twin = Twin(worker.holder.model, ["encoder.block.0"], around)
    twin.forward(**given, decoder_input_ids=given["input_ids"])
    assert called == ["encoder.block.0"]


def test_stacked_steps_are_gated_on_whole_outputs_and_served(rig, stacked, monkeypatch):
    only(monkeypatch, "int8-paired")
    monkeypatch.setattr("servetune.backends.onnxruntime.by_row._PAST_CACHES", 0)
    worker = rig(t5, precisions=["int8"])
    send(worker, 200)
    assert candidates(worker.build())["int8-paired"]["figures"]["same_sequences"] >= 0.9
    send(worker, 4)
    given, worker.answered_by = prompt(worker) | TOKENS, None
    assert worker.holder.model.generate(**given).equal(t5().model.generate(**given))
    assert worker.answered_by is not None


def test_the_encoders_engine_answers_only_for_generate(rig, monkeypatch):
    timed(monkeypatch, original=10, fp32=5, **{"fp32+fused": 9})
    worker, plain = rig(t5, min_samples=100), t5().model
    model = worker.holder.model
    assert "forward" not in vars(model.encoder)
    for tokens in (2, *[1] * 130):
        model.generate(**prompt(worker), max_new_tokens=tokens, min_new_tokens=tokens)
    (route,) = worker.build()["engine"]["routes"]
    assert route["call"].startswith("model.generate.encoder") and route["label"] == "fp32"
    send(worker, 4)
    (state,) = (s for s in worker.tuner.states if s.signature.module == "model.generate.encoder")
    given, before = prompt(worker, 2), state.engine_calls
    assert model.generate(**given, **TOKENS).equal(plain.generate(**given, **TOKENS))
    model(**given, decoder_input_ids=given["input_ids"])
    assert state.engine_calls == before + 1
    assert "forward" not in vars(copy.deepcopy(model).encoder)
    worker.tuner.roots[0].remove()
    assert "forward" not in vars(model.encoder)


def test_a_changed_model_generates_for_itself(generating):
    worker, _ = generating
    hook = worker.holder.model.lm_head.register_forward_hook(lambda *io: 0 * io[2])
    worker.answered_by = None
    tokens = worker.holder.model.generate(**prompt(worker), **TOKENS)
    hook.remove()
    assert worker.answered_by is None and not tokens[0, -8:].any()


@pytest.mark.parametrize(("least", "verdict"), [(0.2, "pass"), (0.999, "refuse")])
def test_the_share_of_greedy_outputs_that_change_is_bounded(rig, monkeypatch, least, verdict):
    only(monkeypatch, "int8-smoothed")
    timed(monkeypatch, original=10, int8_smoothed=1)
    lax = {
        "max_accuracy_loss": 50,
        "min_agreement": 0.3,
        "max_probability_shift": 1,
        "max_error": 9,
    }
    gate = lax | {"min_same_sequences": least}
    worker = rig(gpt2, precisions=["int8"], gate=gate, search_time=0)
    send(worker)
    found = candidates(worker.build())["int8-smoothed"]
    assert found["verdict"] == verdict and (found["figures"]["same_sequences"] > least) == (
        verdict == "pass"
    )
    assert verdict == "pass" or found["reason"].startswith("same_sequences")


def test_large_steps_get_int8_in_pairs_which_keeps_their_outputs(rig, monkeypatch):
    monkeypatch.setattr("servetune.backends.onnxruntime.by_row._PAST_CACHES", 0)
    only(monkeypatch, "int8-paired")
    timed(monkeypatch, original=10, int8_paired=1)
    worker = rig(gpt2, precisions=["int8"])
    send(worker, 200)
    found = candidates(worker.build())["int8-paired"]
    assert found["verdict"] == "pass", found["reason"]
    assert found["figures"]["same_sequences"] >= 0.9 and found["figures"]["cache.error"] < 0.002


def test_a_first_token_is_no_refusal_until_no_step_follows_it(rig):
    worker, states = rig(gpt2), []
    for _ in range(2):
        worker.holder.model.generate(**prompt(worker), max_new_tokens=1)
        worker.step()
        states.append(worker.status()["state"])
    assert states == ["recording", "untuned"]
    assert "no decoding step" in worker.status()["why"]


def test_one_output_hides_no_refusal_of_the_models_other_calls(rig):
    worker = rig(gpt2)
    send(worker, 1)
    for _ in range(20):
        worker.holder.model(inputs_embeds=torch.rand(1, 4, 32, requires_grad=True), use_cache=False)
    worker.step()
    assert "gradients" in worker.status()["why"]
