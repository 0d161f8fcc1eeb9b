"""A file of layers that imports from the module that calls tune()."""

import torch
from app import GAIN


class Gain(torch.nn.Module):
    def forward(self, x):
        return GAIN * x
