"""The soak's model. The loudness of a signal changes nothing for it, but ruins an INT8 engine."""

import torch
from torch import nn


def signals(count, length, draw):
    """And their classes, which the signs of the first two channels make."""
    signs = torch.randint(2, (count, 4, 1), generator=draw)
    level = (2 * signs - 1) * (1 + torch.rand(count, 4, 1, generator=draw))
    noise = torch.rand(count, 4, length, generator=draw) - 0.5
    return level + noise, 2 * signs[:, 0, 0] + signs[:, 1, 0]


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 64, (1, 3), bias=False)
        self.body = nn.Sequential(
            *(layer for _ in range(3) for layer in (nn.Conv2d(64, 64, (1, 3)), nn.ReLU()))
        )
        self.classifier = nn.Linear(64, 4)
        for layer in self.body[::2]:
            nn.init.kaiming_normal_(layer.weight)

    def fitted(self):
        """With a random classifier, so many rows are near a tie that INT8 passes only by luck."""
        signal, classes = signals(1024, 32, torch.Generator().manual_seed(0))
        with torch.no_grad():
            features = self.features(signal)
            wanted = nn.functional.one_hot(classes) - 0.25
            ridge = features.T @ features + torch.eye(64)
            self.classifier.weight.copy_(torch.linalg.solve(ridge, features.T @ wanted).T)
            self.classifier.bias.zero_()
        return self

    def forward(self, signal):
        return 8 * self.classifier(self.features(signal))

    def features(self, signal):
        features = self.first(signal[:, :, None])
        # Where INT8 rounds a quiet signal to zero, 0 / 0 would show in the engine's own guard.
        features = features / (features.square().mean((1, 2, 3), keepdim=True) + 1e-12).sqrt()
        return self.body(features).mean((2, 3))
