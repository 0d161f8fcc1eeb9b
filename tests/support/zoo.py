"""Small modules with seeded weights, and calls for them. `call` returns (args, kwargs)."""

from collections import deque, namedtuple

import torch
from torch import nn

from support import traps


def kind(name):
    return globals().get(name) or getattr(traps, name)


def make(name, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = kind(name)().eval()
    return module.finished() if hasattr(module, "finished") else module


def tokens(draw, length=None, batch=1, pad_to=None):
    lengths = [length or int(torch.randint(8, 33, (), generator=draw)) for _ in range(batch)]
    width = pad_to or max(lengths)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, 100, (batch, width), generator=draw) * mask, mask


class Classifier(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, width))
        self.classifier = nn.Linear(width, 3)

    def forward(self, x):
        return 8 * self.classifier(self.body(x))

    @staticmethod
    def call(draw, batch=1):
        return (torch.randn(batch, 16, generator=draw),), {}


class Text(nn.Module):
    """Mean pooling under a mask: neither padding nor other rows change an answer."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        self.mix = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
        self.classifier = nn.Linear(64, 3)

    def pooled(self, ids, mask):
        return (self.mix(self.embedding(ids)) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, ids, mask):
        return {"logits": 40 * self.classifier(self.pooled(ids, mask))}

    @staticmethod
    def call(draw, **shape):
        return tokens(draw, **shape), {}


class LengthMatters(Text):
    """Divides by the padded length, so padding may be neither cut nor added."""

    def forward(self, ids, mask):
        return {"logits": 40 * self.classifier(self.mix(self.embedding(ids)).mean(1)) + mask[:, :1]}


class LongCallsDiffer(Text):
    """Scales by the padded length, but only past the lengths that tests send."""

    def pooled(self, ids, mask):
        length = torch.ones_like(mask).sum(1, keepdim=True)
        return super().pooled(ids, mask) * (length / 50).clamp(1)


class RowsMatter(Text):
    """Centres the batch, so its rows cannot be run apart."""

    def pooled(self, ids, mask):
        pooled = super().pooled(ids, mask)
        return pooled - pooled.mean(0)


class Tagger(Text):
    def forward(self, ids, mask):
        return {"logits": 40 * self.classifier(self.mix(self.embedding(ids)) * mask[..., None])}


class BranchesOnLength(Text):
    def forward(self, ids, mask):
        logits = 40 * self.classifier(self.pooled(ids, mask))
        return -logits if ids.shape[1] > 40 else logits


class ShiftedIds(Text):
    def forward(self, ids, mask):
        return 40 * self.classifier(self.pooled(ids - 3 * mask * ids[:, :1].eq(7), mask))

    @staticmethod
    def call(draw, **shape):
        ids, mask = tokens(draw, **shape)
        ids[:, 0], ids[:, 1] = 9, 1
        return (ids, mask), {}


class MinimumLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.classifier = nn.Conv1d(1, 8, 7), nn.Linear(8, 3)

    def forward(self, wave):
        return 20 * self.classifier(self.convolution(wave[:, None]).tanh().mean(2))

    @staticmethod
    def call(draw, length=None):
        length = length or int(torch.randint(20, 60, (), generator=draw))
        return (torch.randn(1, length, generator=draw),), {}


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()
        )
        self.fc = nn.Linear(16, 4)

    def forward(self, pixels):
        return 10 * self.fc(self.features(pixels).mean((2, 3)))

    @staticmethod
    def call(draw):
        tint = torch.randn(1, 3, 1, 1, generator=draw)
        return (torch.rand(1, 3, 16, 16, generator=draw) + tint,), {}


Found = namedtuple("Found", "logits boxes")


class Detector(Classifier):
    """The boxes hang on small differences between huge features, which 8 bits cannot hold."""

    def __init__(self):
        super().__init__()
        self.locate = nn.Linear(16, 4)
        self.locate.weight.data -= self.locate.weight.data.mean(dim=1, keepdim=True)

    def forward(self, x):
        return Found(super().forward(x), self.locate(1000 + x))


class Nested(Classifier):
    def forward(self, batch, scale=1.0, *, extra=None):
        logits = super().forward(batch["features"][0] + batch["features"][1] * extra)
        return {"logits": logits * scale, "more": (None, [logits.argmax(1)])}

    @staticmethod
    def call(draw):
        a, b, c = torch.randn(3, 1, 16, generator=draw)
        return ({"features": [a, b]}, 2.0), {"extra": c}


class Overflows(Classifier):
    """Its activations pass 65504 when two inputs, each ordinary, are nearly equal."""

    def forward(self, x):
        spike = 1 / ((x[:, :1] - x[:, 1:2]).abs() + 1e-6)
        return super().forward(x * spike / 2)

    @staticmethod
    def call(draw):
        x = torch.randn(1, 16, generator=draw)
        x[0, 1] = x[0, 0] + 0.5
        return (x,), {}


class Scripted(Classifier):
    def forward(self, x):
        logits = 8 * self.classifier(self.body(x))
        return logits if bool(x.sum() > 0) else -logits

    def finished(self):
        return torch.jit.script(self)


class Traced(Classifier):
    def finished(self):
        return torch.jit.trace(self, torch.zeros(1, 16))


class BranchesOnValues(Classifier):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


class SlicesByInput(Classifier):
    def forward(self, x, count):
        return super().forward(x)[:, : int(count)].sum(1)

    @staticmethod
    def call(draw):
        return (torch.randn(1, 16, generator=draw), torch.randint(1, 4, (), generator=draw)), {}


class Counts(Classifier):
    def __init__(self):
        super().__init__()
        self._history = deque()

    def forward(self, x):
        self._history.append(1)
        return super().forward(x) + (len(self._history) > 10_000)


class RunningMean(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.mean)


class DropoutLeftOn(Classifier):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return super().forward(self.dropout(x))

    def finished(self):
        return self.train()


class Noisy(Classifier):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.001, training=True))


class ChangesInput(Classifier):
    def forward(self, x):
        return super().forward(x.mul_(2))


class Hooked(Classifier):
    def finished(self):
        self.seen = []
        self.body.register_forward_hook(lambda module, args, output: self.seen.append(1))
        return self


class TakesText(Classifier):
    def forward(self, x, note):
        return super().forward(x) * len(note)

    @staticmethod
    def call(draw):
        return (torch.randn(1, 16, generator=draw), "a private sentence"), {}


class ReturnsArray(Classifier):
    def forward(self, x):
        return super().forward(x).detach().cpu().numpy().astype(str)


def Bert():
    import transformers

    config = transformers.BertConfig(
        vocab_size=100,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
        max_position_embeddings=48,
        initializer_range=0.05,
    )
    return transformers.BertForSequenceClassification(config)


def _bert_call(draw, **shape):
    ids, mask = tokens(draw, **shape)
    return (), {"input_ids": ids, "attention_mask": mask}


def ModernBert():
    """With rotary positions, and a window of attention that is shorter than most rows."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(
        vocab_size=100,
        num_hidden_layers=2,
        local_attention=8,
        classifier_pooling="mean",
        **sizes,
        **ids,
    )
    return transformers.ModernBertForSequenceClassification(config)


Bert.call = ModernBert.call = _bert_call
