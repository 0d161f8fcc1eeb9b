"""The soak's model. The loudness of a signal changes nothing for it, but ruins an INT8 engine."""

from torch import nn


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

    def forward(self, signal):
        features = self.first(signal[:, :, None])
        # Where INT8 rounds a quiet signal to zero, 0 / 0 would show in the engine's own guard.
        features = features / (features.square().mean((1, 2, 3), keepdim=True) + 1e-12).sqrt()
        return 8 * self.classifier(self.body(features).mean((2, 3)))
