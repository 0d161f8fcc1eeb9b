"""Modules whose behaviour an export would freeze or lose: served as before, with a reason."""

from types import SimpleNamespace

import pytest
import torch

from servetune.hosting import Host, Loader
from servetune.model.watch import HOOKED, Watch
from servetune.serving.tuner import Tuner
from servetune.settings import parse_settings


def tuner_of(holder, section, folder):
    unused = Loader(function="")
    return Tuner(Host("m", "1", folder, [holder], lambda: parse_settings(section), unused), folder)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("BranchesOnValues", "branches on the values"),
        ("Counts", "keeps state between calls, in _history"),
        ("Noisy", "random numbers"),
        ("ChangesInput", "changes its arguments in place"),
    ],
)
def test_the_builder_refuses_once(rig, model, reason):
    worker = rig(model, modules="model")
    worker.send()
    status = worker.build()
    assert status["state"] == "untuned" and reason in status["why"]
    (refusal,) = status["refusals"]
    ending = f"{refusal['what']} {refusal['remedy']} Log: {status['log']}"
    assert refusal["remedy"] and status["why"].endswith(ending)
    assert refusal["kind"] == ("export" if model == "BranchesOnValues" else "module")
    assert refusal["kind"] == "module" or refusal["where"].startswith("zoo.py:")
    worker.send(300)
    assert not worker.jobs and worker.status()["engine_share"] == 0


def test_dropout_that_shows_only_in_a_recorded_answer_is_named(rig, monkeypatch):
    monkeypatch.setattr("servetune.tuning.original.module.reproduces", lambda *_: True)
    monkeypatch.setattr("servetune.tuning.original.recording.reproduces", lambda *_: False)
    worker = rig("Noisy")
    worker.send()
    assert "call eval()" in worker.build()["why"]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("RunningMean", "state changed"),
        ("DropoutLeftOn", "call eval()"),
        ("Hooked", "hooks"),
        ("TakesText", "called with a str"),
        ("ReturnsArray", "returns a ndarray"),
    ],
)
def test_the_worker_sees_it_and_builds_nothing(rig, model, reason):
    worker = rig(model)
    worker.send()
    status = worker.status()
    assert reason in status["why"] and not worker.jobs
    (refusal,) = status["refusals"]
    assert reason in refusal["what"] and (refusal["kind"], refusal["where"]) == ("module", "model")
    assert refusal["remedy"] and status["why"].endswith(f"{refusal['remedy']} Log: {status['log']}")
    stored = b"".join(path.read_bytes() for path in worker.home.rglob("*") if path.is_file())
    assert b"private sentence" not in stored


def test_an_integer_that_drives_a_slice_is_not_frozen(rig):
    worker = rig("SlicesByInput", modules="model")
    worker.send()
    assert "branches on the values" in worker.build()["why"]
    calls = [((torch.ones(1, 16), torch.tensor(count)), {}) for count in (1, 2, 3, 0, 7)]
    assert set(map(worker.check, calls)) == {"original"} and not worker.jobs


def test_weights_changed_after_adoption(rig):
    changes = [
        lambda module: module.classifier.weight.mul_(2),
        lambda module: setattr(module, "body", torch.nn.Linear(16, 32).requires_grad_(False)),
        lambda module: module.classifier.weight.data.mul_(2),
    ]
    engine = rig("Classifier").tune()["engine"]["id"]
    for change in changes:
        worker = rig("Classifier")
        worker.send(2)
        assert worker.check() == engine
        for module in (worker.model, worker.plain):
            torch.manual_seed(1)
            with torch.no_grad():
                change(module)
        assert worker.check() == "original"
        worker.step()
        assert "changed after initialize" in worker.tuner.heartbeat.problem


@pytest.mark.parametrize(("name", "value"), [("_sign", -1), ("names", ["a", "b"])])
def test_a_switch_that_is_set_for_one_call_sends_that_call_to_the_original(name, value):
    inner = type("Adapter", (torch.nn.Linear,), {"__module__": __name__})(2, 2)
    inner._sign, inner.names = 1, ["a"]
    watch, before = Watch(torch.nn.Sequential(inner)), getattr(inner, name)
    for other in (value, torch.ones(2)):
        setattr(inner, name, other)
        assert f"attribute 0.{name} differs" in watch.check()
    setattr(inner, name, before)
    assert watch.check() is watch.inspect() is None


@pytest.mark.parametrize("length", [12, 300])
def test_a_check_that_waits_for_the_engine_still_decides_who_answers(tuned, length):
    """As on a GPU. The engine declines the longer call before the check is reached."""
    worker = tuned()
    (interceptor,), (state,) = worker.tuner.interceptors, worker.tuner.states
    interceptor._checks_late = True
    hooks = [m.mix.register_forward_hook(lambda *io: -io[2]) for m in (worker.model, worker.plain)]
    assert worker.check(length=length) == worker.check(length=length) == "original"
    assert not state.pending and state.fallbacks[HOOKED] == interceptor.passed[HOOKED] == 1
    for hook in hooks:
        hook.remove()
    assert worker.check() == worker.status()["engine"]["id"]


def test_oversized_calls_are_said_and_do_not_end_recording(rig):
    worker = rig("Classifier", max_samples=200)
    worker.send(2, batch=300)
    assert "larger than servetune.max_samples" in worker.status()["why"]
    assert [(r["kind"], r["where"]) for r in worker.status()["refusals"]] == [
        ("setting", "max_samples")
    ]
    worker.send(250)
    assert worker.jobs and not worker.status()["refusals"]


def test_a_replaced_module_is_said(tuned, monkeypatch):
    monkeypatch.setattr("servetune.serving.tuner._INSPECT_EVERY", 0)
    worker = tuned()
    worker.holder.model = worker.plain
    worker.step()
    assert "replaced its module" in worker.status()["why"]


@pytest.mark.parametrize(
    ("section", "reason"),
    [({}, "no torch.nn.Module"), ({"min_sample": 3}, "Did you mean min_samples?")],
)
def test_nothing_to_tune_and_bad_settings_are_said(tmp_path, section, reason):
    tuner = tuner_of(SimpleNamespace(model=len), section, tmp_path)
    tuner.keep()
    tuner.follow()
    (beat,) = tuner.model.heartbeats()
    assert reason in beat.problem and reason in beat.refusal.what and beat.refusal.remedy


def test_modules_are_found_and_selected(tmp_path):
    def paths(**section):
        first, second = (torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2))
        holder = SimpleNamespace(a=first, again=first[0], pipe=SimpleNamespace(parts={"b": second}))
        tuner = tuner_of(holder, section, tmp_path)
        return tuner.board.off or [interceptor.path for interceptor in tuner.interceptors]

    assert paths() == ["a", "pipe.parts.b"]
    assert paths(modules="a.0") == ["a.0"]
    assert "Did you mean pipe.parts.b?" in paths(modules="pipe.part.b")
