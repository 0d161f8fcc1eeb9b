"""A server's module: it is imported by name, and tunes a class of its own while that goes on."""

import copy
import os
import threading

import psutil
import torch
from common import QUICK, check, count_run, until

import servetune

count_run()


class Net(torch.nn.Linear):
    def forward(self, x):
        return 8 * super().forward(x)


def load():
    net = Net(16, 3)
    net.load_state_dict(torch.load("weights.pt"))
    net.lock = threading.Lock()
    return net


plain = Net(16, 3).eval()
torch.save(plain.state_dict(), "weights.pt")
net = load().eval() if os.environ.get("LOAD") else copy.deepcopy(plain)
tuning = servetune.tune(net, name="net", load=load if os.environ.get("LOAD") else None, **QUICK)


def serve():
    until(tuning, lambda: check(net, plain))


def leave_in_mid_build():
    def has_grandchild(status):
        return len(psutil.Process().children(recursive=True)) > 1

    until(tuning, lambda: check(net, plain), has_grandchild)
    print(*(child.pid for child in psutil.Process().children(recursive=True)))
