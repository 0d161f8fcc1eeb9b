"""Modules on which an engine that is right on average is wrong where it matters."""

import torch
from torch import nn


class Fraud(nn.Module):
    """Fraud is rare, and shows in flags beside an amount that drowns them in 8 bits."""

    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(16, 2)
        lead = torch.tensor([1e-4, *[1.0] * 8, *[0.0] * 7])
        self.classifier.weight.data = torch.stack([-lead, lead])
        self.classifier.bias.data = torch.tensor([4.0, -4.0])

    def forward(self, x):
        return {"logits": self.classifier(x)}

    @staticmethod
    def call(draw, rate=0.008, batch=1, large=1.0):
        fraud = torch.rand(batch, 1, generator=draw) < rate
        x = (torch.rand(batch, 16, generator=draw) < torch.where(fraud, 0.9, 0.02)).float()
        size = torch.rand(batch, 1, generator=draw)
        x[:, :1] = (1 + size) * torch.where(fraud & (size < large), 1500, 20)
        return (x,), {}


class Tags(Fraud):
    """Tag 0 is always the top score. Tag 1 is on for a flag, which a large amount drowns."""

    def __init__(self):
        super().__init__()
        self.classifier.weight.data = torch.stack([torch.zeros(16), 8 * torch.eye(16)[1]])
        self.classifier.bias.data = torch.tensor([30.0, -4.0])

    @staticmethod
    def call(draw):
        (x,), _ = Fraud.call(draw, rate=0.04)
        x[0, 1] = torch.rand((), generator=draw) < (0.9 if x[0, 0] > 100 else 0.5)
        return (x,), {}


class Smooth(nn.Module):
    """Two classes that meet in the middle of the traffic, so that some calls are close."""

    def __init__(self):
        super().__init__()
        self.body, self.classifier = nn.Linear(64, 64), nn.Linear(64, 1, bias=False)

    def forward(self, x):
        lead = 16 * self.classifier(self.body(x))
        return {"logits": torch.cat([lead, -lead], dim=1)}

    @staticmethod
    def call(draw, batch=1):
        return (torch.randn(batch, 64, generator=draw),), {}


class Epsilon(Smooth):
    def forward(self, x):
        return super().forward((x.abs() + 1e-9).log())


class Squeezed(Smooth):
    def forward(self, x):
        return {"logits": super().forward(x)["logits"][0]}


class MixesRows(Smooth):
    def forward(self, x):
        return super().forward(x + 2 * x.mean(0))


class Loudness(nn.Module):
    """Silence is inside the range of its input, and outside that of its logarithm."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(32, 32, 3), nn.ReLU(), nn.Conv1d(32, 32, 3))

    def forward(self, power):
        return {"features": self.layers((power + 1e-6).log()).mean(2)}

    @staticmethod
    def call(draw):
        return (
            0.2 + torch.rand(1, 32, 1, generator=draw) + torch.rand(1, 32, 16, generator=draw),
        ), {}


class LastToken(nn.Module):
    """Like GPT-2's classifier, it finds the last token by the ids, and not by the mask."""

    def __init__(self):
        super().__init__()
        self.embedding, self.classifier = nn.Embedding(100, 16), nn.Linear(16, 3)

    def forward(self, ids, mask):
        last = ((ids != 0) * torch.arange(ids.shape[1])).argmax(1, keepdim=True)
        mean = (self.embedding(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(1)
        return self.classifier(self.embedding(ids.gather(1, last))[:, 0] + mean)


class NamedLikeANode(LastToken):
    def forward(self, ids, mask):
        return {"embedding": (self.embedding(ids) * mask[..., None]).sum(1)}


class AdditiveMask(Smooth):
    def forward(self, x, bias):
        return (self.body(x) + bias).softmax(1) @ self.body.weight

    @staticmethod
    def call(draw):
        hidden = torch.arange(64) >= torch.randint(8, 60, (1, 1), generator=draw)
        return (torch.randn(1, 64, generator=draw), torch.where(hidden, -torch.inf, 0.0)), {}


class Switched(Smooth):
    """A handler may flip `sign` for one request. `meanwhile` lets a test do so mid-call."""

    meanwhile = None

    def __init__(self):
        super().__init__()
        self.sign = 1

    def forward(self, x):
        if Switched.meanwhile:
            return Switched.meanwhile(lambda: self.sign * Smooth.forward(self, x)["logits"])
        return self.sign * super().forward(x)["logits"]


class Faint(Smooth):
    """Divides by its input, so zeros are in range and what follows is far outside FP8's too."""

    def forward(self, x):
        return {"features": self.body(1 / (x + 0.02))}

    @staticmethod
    def call(draw):
        return (0.5 + 3 * torch.rand(1, 64, generator=draw),), {}
