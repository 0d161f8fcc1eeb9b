"""`servetune.tune` short of a build: its arguments, the builder's copy and the code's digest."""

import copy
import functools
import io
import pickle
import sys
import threading
import time
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
from torch import nn

import servetune
from servetune import GateSettings, ServeTuneError
from servetune.control.status import model_status
from servetune.hosts.inprocess.copying import Copy
from servetune.hosts.inprocess.own_code import OwnCode
from servetune.model.identity import weights_digest
from support import zoo


@pytest.fixture(autouse=True)
def own_home(private_home, tmp_path_factory, monkeypatch):
    """tune() points from the default store to its own."""
    monkeypatch.setenv("SERVETUNE_HOME", str(tmp_path_factory.mktemp("home")))


def locked():
    module = zoo.make("Classifier")
    module.lock = threading.local()
    return module


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": "model.pt"}, "got a str but takes a torch.nn.Module"),
        ({"module": SimpleNamespace(model=nn.ReLU())}, r"Pass its \.model"),
        ({"module": nn.ReLU()}, "no weights"),
        ({"module": nn.Linear(2, 2, device="meta")}, "lie on meta"),
        ({"module": locked()}, "cannot be copied.*local.*Pass load="),
        ({"name": None}, "name is None"),
        ({"name": ""}, "name is ''"),
        ({"name": "a\nb"}, r"name is 'a\\nb'"),
        ({"name": "é" * 41}, "1 to 80 bytes"),
        ({"name": "org/model"}, "Use 'org-model'"),
        ({"load": "weights.pt"}, "load is a str"),
        ({"load": 0}, "load is a int"),
        ({"load": nn.ReLU()}, "load is a ReLU"),
        ({"load": lambda path: None}, "no arguments"),
        ({"load": functools.partial(print, threading.local())}, "load cannot be copied"),
        ({"min_sample": 5}, "Did you mean min_samples"),
        ({"gate": {"min_cosine": "high"}}, "gate.min_cosine"),
        ({"gate": {"metric": "nowhere.py:loss"}}, "cannot be loaded"),
        ({"modules": "bodi"}, "Did you mean body"),
        ({"handler": "handler.py"}, "setting for archives"),
        ({"builder": "ray://head:10001"}, "builds on this machine"),
        ({"backends": "tensorrt"}, "no backend for the module's device"),
    ],
)
def test_a_bad_argument_raises_at_once_and_changes_nothing(arguments, message, tmp_path):
    arguments = {"module": zoo.make("Classifier"), "name": "m", "store": tmp_path} | arguments
    with pytest.raises(ServeTuneError, match=message):
        servetune.tune(**arguments)
    assert "forward" not in getattr(arguments["module"], "__dict__", ())
    assert not list(tmp_path.iterdir())


def test_a_module_is_tuned_once_at_a_time(tmp_path):
    module = zoo.make("Classifier")
    with servetune.tune(module, name="m", store=tmp_path):
        for overlapping in (module, module.body, nn.Sequential(module)):
            with pytest.raises(ServeTuneError, match="being tuned already"):
                servetune.tune(overlapping, name="other", store=tmp_path)
        servetune.tune(copy.deepcopy(module), name="other", store=tmp_path).close()


def test_no_thread_runs_before_the_first_call_and_close_stores_the_last_samples(tmp_path):
    module, threads = zoo.make("Classifier"), set(threading.enumerate())
    with servetune.tune(module, name="a b.é", store=tmp_path, modules="body") as tuning:
        assert model_status("a b.é")["why"] == "Waiting for the first call."
        assert set(threading.enumerate()) <= threads
        for _ in range(8):
            module(torch.randn(1, 16))
    assert (tuning.status()["state"], tuning.status()["rows"]) == ("stopped", 8)
    assert tuning.status() == model_status("a b.é")


def test_a_store_that_cannot_be_written_fails_no_call(tmp_path):
    (tmp_path / "file").touch()
    module, x = zoo.make("Classifier"), torch.randn(1, 16)
    with servetune.tune(module, name="m", store=tmp_path / "file" / "store") as tuning:
        assert module(x).equal(zoo.make("Classifier")(x))
        deadline = time.monotonic() + 60
        while tuning.status()["state"] != "untuned":
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert "Not a directory" in tuning.status()["why"]


def doubled(module, x):
    return 2 * type(module).forward(module, x)


@pytest.mark.parametrize("patched", [False, True])
def test_copies_are_plain_modules_and_close_restores_the_forward(tmp_path, patched):
    module, x = zoo.make("Classifier"), torch.randn(1, 16)
    if patched:
        module.forward = functools.partial(doubled, module)
    before, expected = dict(vars(module)), module(x)
    with servetune.tune(module, name="m", store=tmp_path):
        torch.save(module, saved := io.BytesIO())
        twins = copy.deepcopy(module), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert b"servetune" not in saved.getvalue() and vars(module) == before
    nn.init.zeros_(module.classifier.weight)
    assert all(twin(x).equal(expected) for twin in twins)


def odd_tensors():
    module = zoo.make("Classifier")
    module.twin = nn.Linear(32, 3)
    module.twin.weight = module.classifier.weight
    module.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last).bfloat16()
    module.register_buffer("spread", torch.arange(3).expand(2, 3), persistent=False)
    module.loose = [torch.tensor(True), torch.empty(0, 2), torch.ones(2, dtype=torch.complex64)]
    module.conv.weight.mark = "kept"
    return module


def normed(norm):
    module = zoo.make("Classifier")
    norm(module.classifier)
    return module


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    module = BertModel(BertConfig(num_hidden_layers=1, vocab_size=9, **sizes)).eval()
    module(torch.ones(1, 2).long(), output_hidden_states=True)  # which installs hooks
    return module


@pytest.mark.parametrize(
    "make",
    [
        odd_tensors,
        bert,
        lambda: normed(nn.utils.parametrizations.weight_norm),
        lambda: normed(nn.utils.weight_norm),
        lambda: torch.jit.script(zoo.make("Classifier")),
        lambda: torch.jit.freeze(torch.jit.script(zoo.make("Classifier"))),
        lambda: nn.Sequential(torch.jit.script(zoo.make("Classifier"))),
        lambda: torch.compile(zoo.make("Classifier"), backend="eager"),
        lambda: nn.LSTM(16, 4),
    ],
)
def test_the_builders_copy_is_the_same_module(make, monkeypatch):
    module, pipe = make(), io.BytesIO()
    Copy(module, None, (), GateSettings()).send(pipe)
    pipe.seek(0)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe))
    twin = pickle.loads(pickle.load(pipe)[0])[0]
    assert (
        weights_digest({"": twin}, True) == weights_digest({"": module}, True) and not pipe.read()
    )
    x = torch.ones(1, 2).long() if make is bert else torch.randn(1, 16)
    assert twin(x)[0].equal(module(x)[0])
    if make is odd_tensors:
        assert twin.twin.weight is twin.classifier.weight and twin.conv.weight.mark == "kept"
        assert twin.conv.weight.stride() == module.conv.weight.stride()
        torch.testing.assert_close(twin.loose, module.loose)


CELL = """
import argparse, dataclasses, functools, threading, time
import numpy as np, torch
LIMITS, ARGS = {"top": 5}, argparse.Namespace(floor=-7, port=8000, clamp=0)
SHIFT, SLOPE, STARTED, LOCK = torch.tensor(11.0), np.float32(13), time.time(), threading.Lock()
calls = 0
@dataclasses.dataclass
class Config:
    power: int
@functools.lru_cache
def slack():
    return 23
def clip(x, low=0):
    return x.clamp(low + ARGS.floor, LIMITS["top"] + slack())
class Net(torch.nn.Linear):
    @torch.no_grad()
    def forward(self, x):
        global calls
        calls += 1
        y = clip(super().forward(x)) * self.gain
        return y ** self.config.power * SLOPE + SHIFT + self._steps[0]
    @property
    def gain(self):
        return 2
    def health(self):
        with LOCK:
            return time.time() - STARTED
net = Net(2, 2)
net.extra, net.config, net._steps = lambda x: x + 1, Config(17), [19]
unrelated = 1
"""


def cell(source=CELL):
    exec(compile(source, "<cell>", "exec"), names := {"__name__": "notebook"})
    return names


@pytest.mark.parametrize(
    "edit",
    [("low=0", "low=1"), ("x.clamp", "x.clip"), ("n 2", "n 3"), ("x + 1", "x - 1")]
    + [(number, "4") for number in ("5", "7,", "11", "13", "17", "19", "23")],
)
def test_an_edit_of_what_a_call_reaches_changes_the_digest_and_no_other_does(edit):
    same = "\n\n" + CELL.replace("unrelated = 1", "unrelated = 2").replace("8000", "8001")
    edited = CELL.replace(edit[0], edit[1] + "," * edit[0].endswith(","))
    first, second, third = (OwnCode(cell(source)["net"]).digest for source in (CELL, same, edited))
    assert first == second != third


def test_a_global_that_changes_after_tune_is_noticed_before_the_next_answer(tmp_path):
    names = cell()
    with servetune.tune(net := names["net"], name="m", store=tmp_path) as tuning:
        check = tuning._tuner.interceptors[0].watch.check
        net.eval()(torch.ones(1, 2))
        assert check() is None
        names["ARGS"].floor = 0
        assert "reads floor" in check()
        vars(names["ARGS"]).update(floor=-7, port=1, clamp=1)
        assert check() is None
        names["clip"] = abs
        assert "reads clip" in check()


def test_a_notebooks_classes_can_be_tuned_again_and_pickled_by_value(tmp_path):
    net = cell(CELL.replace("with LOCK", "if True").replace("@functools.lru_cache", ""))["net"]
    for _ in range(2):
        with servetune.tune(net, name="m", store=tmp_path):
            twin = pickle.loads(cloudpickle.dumps(net))
    twin.config.power = 1
    assert not twin(torch.ones(1, 2)).equal(net(torch.ones(1, 2)))


def test_a_notebooks_locks_and_caches_are_made_afresh_for_the_builder(monkeypatch):
    source = CELL.replace("@property", "@functools.cached_property")
    net, pipe = cell(source.replace("calls += 1", "with LOCK: calls += 1"))["net"], io.BytesIO()
    Copy(net, None, OwnCode(net).reads, GateSettings()).send(pipe)
    pipe.seek(0)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe))
    twin, _ = pickle.loads(pickle.load(pipe)[0])
    assert twin(torch.ones(1, 2)).equal(net(torch.ones(1, 2)))


def test_shallow_copies_and_saved_graph_modules_have_no_forward_of_ours(tmp_path):
    for module in (nn.Linear(2, 2), nn.GRU(2, 2), torch.fx.symbolic_trace(nn.Linear(2, 2))):
        with servetune.tune(module.eval(), name="m", store=tmp_path):
            twins = copy.copy(module), pickle.loads(pickle.dumps(module))
            assert not any("forward" in vars(twin) for twin in twins)
