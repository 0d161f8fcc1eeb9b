"""The model file of the rows that are about archives and handlers, not about a model."""

from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.classifier = nn.Linear(512, 3)

    def forward(self, x):
        return 20 * self.classifier(self.body(x))
