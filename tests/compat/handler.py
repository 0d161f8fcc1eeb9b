"""The user's handler in the archives: rows of eight numbers in, rows of four out."""

import os
import time
from pathlib import Path

import torch


def network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4)
    return torch.nn.Sequential(*layers).eval()


class Handler:
    def initialize(self, context):
        # Builders run this too, so a test can keep one at work for as long as it likes.
        while Path(os.environ["COMPAT_FOLDER"], f"{context.model_name}.hold").exists():
            time.sleep(0.05)
        self.model = network()

    def handle(self, data, context):
        with torch.no_grad():
            return [self.model(torch.tensor(each["body"]["rows"])).tolist() for each in data]
