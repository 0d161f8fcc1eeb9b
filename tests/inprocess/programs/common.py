"""What the programs share. The tuned classes are not here: no builder may import theirs."""

import os
import time

import torch

QUICK = {"min_samples": 200, "precisions": "fp32", "min_speedup": 0, "backends": "onnxruntime"}


def count_run():
    with open("runs", "a") as runs:
        print(os.getpid(), file=runs)


def own(status):
    return next((w for w in status["workers"] if w["pid"] == os.getpid()), {"engine_calls": 0})


def until(tuning, call, done=lambda status: own(status)["engine_calls"] > 20):
    deadline = time.monotonic() + 400
    while not done(status := tuning.status()):
        assert time.monotonic() < deadline and status["state"] != "untuned", status["why"]
        for _ in range(10):
            call()
        time.sleep(0.1)
    return status


def check(module, plain, tolerance=1e-3):
    x = torch.randn(1, 16)
    with torch.no_grad():
        torch.testing.assert_close(module(x), plain(x), atol=tolerance, rtol=tolerance)
