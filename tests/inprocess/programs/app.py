"""A server's module: it is imported by name, and tunes a class of its own while that goes on."""

import copy
import importlib
import os
import signal
import threading

import psutil
import torch
from common import QUICK, check, count_run, until

import servetune

count_run()
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
GAIN, REQUEST = 8, threading.local()
Gain = importlib.import_module("sibling").Gain


class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(16, 3), Gain())

    def predict(self, x):
        REQUEST.x = x
        return self(x)


def loss(original, candidate):
    return float(abs(original["output"] - candidate["output"]).max())


def load():
    net = Net()
    net.load_state_dict(torch.load("weights.pt"))
    net.local = threading.local()
    return net


plain = Net().eval()
torch.save(plain.state_dict(), "weights.pt")
net = load().eval() if os.environ.get("LOAD") else copy.deepcopy(plain)
settings = QUICK | {"gate": {"metric": "app.py:loss"}}
tuning = servetune.tune(net, name="net", load=load if os.environ.get("LOAD") else None, **settings)


def serve():
    until(tuning, lambda: check(net, plain))


def leave_in_mid_build():
    def has_grandchild(status):
        return len(psutil.Process().children(recursive=True)) > 1

    until(tuning, lambda: check(net, plain), has_grandchild)
    print(*(child.pid for child in psutil.Process().children(recursive=True)))
