"""Workers that are forked before the first call, forked with an engine loaded, and spawned."""

import copy
import multiprocessing
import os
import sys

import torch
from common import QUICK, check, own, until

import servetune


class Net(torch.nn.Sequential):
    def forward(self, x):
        return 8 * super().forward(x)


torch.set_num_threads(2)
torch.manual_seed(0)
net = Net(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 3)).eval()
plain = copy.deepcopy(net)
lossy = {"backends": "openvino", "precisions": "int8"} if sys.argv[1] == "openvino" else {}
tuning = servetune.tune(net, name="net", **QUICK | lossy)


def serve(calls=None):
    """With a number of `calls`, too few to build from, it makes no more until an engine serves."""
    torch.manual_seed(os.getpid())
    if calls:
        for _ in range(calls):
            check(net, plain)
        until(tuning, lambda: None, lambda status: status["engine"])
    until(tuning, lambda: check(net, plain, 0.5 if lossy else 1e-3))
    status = until(tuning, lambda: None, lambda status: not status["builder"])
    assert not own(status)["faults"] and len(status["builds"]) == 1, status
    return status


def run(method, count, *arguments):
    context = multiprocessing.get_context(method)
    workers = [context.Process(target=serve, args=arguments) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * count


if __name__ == "__main__":
    if not lossy:
        run("fork", 3, 80)
    serve()
    run("fork", 2)
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        serve()
        sys.exit()  # through the interpreter's own end, which multiprocessing skips
    if not lossy:
        run("spawn", 1)
    assert serve()["workers"][0]["pid"] == os.getpid()
