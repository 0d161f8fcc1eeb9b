"""Classes of the script itself, called from threads, copied, saved and given back."""

import copy
import io
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import prometheus_client
import torch
from common import QUICK, count_run, until

import servetune

count_run()
DEVICE, SCALE = sys.argv[1], 8


class Batch(NamedTuple):
    x: torch.Tensor


@dataclass
class Scores:
    logits: torch.Tensor


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = torch.nn.Linear(16, 32), torch.nn.Linear(32, 3)
        self.squash = lambda x: x.tanh()

    def forward(self, batch):
        return Scores(SCALE * self.head(self.squash(self.first(batch.x))))


net = Net().eval().to(DEVICE)
plain = copy.deepcopy(net)
backend = "onnxruntime" if DEVICE == "cpu" else "tensorrt"
tuning = servetune.tune(net, name="net", **QUICK | {"backends": backend})


def call(module=net):
    batch = Batch(torch.randn(1, 16).to(DEVICE))
    torch.testing.assert_close(module(batch).logits, plain(batch).logits, atol=1e-2, rtol=1e-2)


with ThreadPoolExecutor(2) as pool:
    for each in [pool.submit(until, tuning, torch.no_grad()(call)) for _ in range(2)]:
        status = each.result()
assert status["state"] == "tuned" and not status["workers"][0]["faults"], status
command = [sys.executable, "-m", "servetune", "status", "net", "--json"]
assert json.loads(subprocess.check_output(command)).keys() == status.keys()
metrics = prometheus_client.generate_latest().decode()
assert 'ServeTuneTuned{ModelName="net",ModelVersion="1.0"} 1.0' in metrics, metrics
assert "ts" not in sys.modules

if DEVICE == "cpu":  # both threads are inside the engine at once
    (state,), both = tuning._tuner.states, threading.Barrier(2)
    engine = state.live.loaded.runner._engine
    run, engine.run = engine.run, lambda inputs: (both.wait(60), run(inputs))[1]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, [net, net]))
    engine.run = run
    assert not both.broken and not state.engine_errors

twin = copy.deepcopy(net)
call(twin)
with torch.no_grad():
    twin.head.bias += 100
    assert twin(Batch(torch.zeros(1, 16, device=DEVICE))).logits.min() > 100
call()
torch.save(net.state_dict(), io.BytesIO())
assert net.state_dict().keys() == plain.state_dict().keys()

tuning.close()
tuning.close()
call()
assert "forward" not in vars(net) and tuning.status()["state"] == "stopped"
assert not [thread for thread in threading.enumerate() if "servetune" in thread.name]
with servetune.tune(net, name="net", **QUICK | {"backends": backend}) as again:
    assert until(again, call)["engine"]["id"] == status["engine"]["id"]
