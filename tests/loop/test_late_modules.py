"""Modules that a handler loads, copies or changes after initialize, or calls only in part."""

import sys
import time

import pytest
import torch
from ts.context import RequestProcessor

from servetune.control.status import model_status
from servetune.hosts.torchserve.archives import make_archive, wrap_archive
from servetune.hosts.torchserve.handler import HEADER, TunedHandler
from servetune.hosts.torchserve.user_handler import fresh_context
from support.rig import QUICK

HANDLER = """
import copy, os, torch
from torch import nn

def Net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

class Handler:
    calls = 0

    def initialize(self, context):
        self.model = self.used = None
        {initialize}

    def handle(self, data, context):
        assert "SERVETUNE_BUILDER" not in os.environ
        self.calls += 1
        with torch.no_grad():
            if self.calls == 1:
                {first}
            {each}
            return [{answer}.tolist() for x in data]
"""
EARLY = "self.model = Net().eval()"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Gives a handler, and `until`, which sends it requests until a condition holds."""
    handlers = []
    monkeypatch.setenv("SERVETUNE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("servetune.serving.tuner._KEEP_EVERY", 0.02)
    monkeypatch.syspath_prepend(tmp_path / "tuned")

    def start(initialize=EARLY, first="pass", each="pass", answer="self.model(x)", **settings):
        source = tmp_path / "late_handler.py"
        source.write_text(
            HANDLER.format(initialize=initialize, first=first, each=each, answer=answer)
        )
        make_archive(tmp_path / "plain", "m", source, [])
        wrap_archive(tmp_path / "plain", tmp_path / "tuned", QUICK | settings)
        context = fresh_context("m", tmp_path / "tuned", None, 1)
        handlers.append(handler := TunedHandler(context))

        def until(condition):
            deadline = time.monotonic() + 240
            while True:
                context.request_processor = [request := RequestProcessor({})]
                (reply,) = handler.handle([x := torch.randn(1, 4)], context)
                if condition(handler.tuner, request.get_response_headers()[HEADER]):
                    return x, reply
                assert time.monotonic() < deadline, model_status("m")["why"]
                time.sleep(0.005)

        return handler, until

    yield start
    for handler in handlers:
        handler.tuner.stop(60)
    for name in ("late_handler", "servetune_handler"):
        sys.modules.pop(name, None)


def recorded(tuner):
    return {state.signature.module for state in tuner.states}


def test_a_module_that_the_first_request_loads_is_tuned(serve):
    """Its weights are random, so only a copy can give the builder the same ones."""
    handler, until = serve(initialize="pass", first=EARLY)
    x, reply = until(lambda _, engine: engine != "original")
    expected = torch.nn.Sequential.forward(handler.tuner.interceptors[0].module, x)
    torch.testing.assert_close(torch.tensor(reply), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("handler", "modules"),
    [
        ({"first": "self.used = copy.deepcopy(self.model)", "answer": "self.used(x)"}, {"used"}),
        ({"first": "self.model[1] = nn.ReLU().eval()"}, {"model"}),
        ({"first": "self.model[0].scales = [0.5]"}, {"model"}),
        ({"each": f"if self.calls == 5: {EARLY}"}, {"model"}),
        ({"answer": "self.model[2](self.model[0](x))"}, {"model.0", "model.2"}),
    ],
)
def test_the_modules_that_answer_are_found(serve, handler, modules):
    handler, until = serve(**handler, min_samples=4000)
    first = handler.tuner
    until(lambda tuner, _: tuner is not first and tuner.target and recorded(tuner) == modules)
    assert first.target.id != handler.tuner.target.id
    assert not handler.tuner.board.faults.counts and first.heartbeat.closed


@pytest.mark.parametrize("each", ["self.used = Net()", "self.model[0].bias += 1"])
def test_a_module_that_gets_calls_or_keeps_changing_keeps_its_tuner(serve, each):
    handler, until = serve(each=each, min_samples=4000)
    first = handler.tuner
    until(lambda tuner, _: tuner is not first or tuner.heartbeat.calls > 100)
    assert handler.tuner is first


def test_one_that_cannot_be_copied_is_said(serve):
    _, until = serve(initialize="pass", first=f"{EARLY}; self.model.rows = (n for n in [])")
    until(lambda tuner, _: "cannot be copied" in (tuner.heartbeat.problem or ""))
    until(lambda *_: "cannot be copied" in model_status("m")["why"])  # it is written afterwards
    assert "Load it in initialize" in model_status("m")["why"]
