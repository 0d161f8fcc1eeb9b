"""Ways in which handlers use their modules. `handler.style` in the config names one."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch
from network import Network
from torch.nn.utils import rnn
from ts.handler_utils.utils import send_intermediate_predict_response

_AMONG_THE_COMPARED = 360  # a row compares the last 80 of its 400 requests


class Plain:
    module = Network
    calls = 0

    def __init__(self, context):
        torch.manual_seed(0)
        self.model = self.module().eval()
        self.start(context)

    def start(self, context):
        pass

    def read(self, request):
        return torch.tensor([request.get("body") or request["data"]])

    def handle(self, requests, context):
        self.calls += 1
        with torch.no_grad():
            return self.answer(torch.cat([*map(self.read, requests)]), context).tolist()

    def answer(self, x, context):
        return self.model(x)


class FromText(Plain):
    """gRPC delivers the body as bytes."""

    def read(self, request):
        return torch.tensor([[*map(float, request["body"].decode().strip("[]").split(","))]])


class TwoModules(Plain):
    def start(self, context):
        self.second = Network().eval()

    def answer(self, x, context):
        return self.model(x) + self.second(x.flip(1))


class SeveralCalls(Plain):
    def answer(self, x, context):
        return torch.cat([self.model(x), self.model(-x), self.model(x=x.flip(1))], dim=1)


class KeepsAnOutput(Plain):
    earlier = 0

    def answer(self, x, context):
        before, self.earlier = self.earlier, self.model(x)
        return self.earlier + before


class Threads(Plain):
    def answer(self, x, context):
        with ThreadPoolExecutor(3) as pool:
            return torch.cat([*pool.map(torch.no_grad()(self.model), (x, -x, x.flip(1)))], dim=1)


class Streams(Plain):
    def answer(self, x, context):
        first = self.model(-x).tolist()
        send_intermediate_predict_response(first, context.request_ids, "Part", 200, context)
        return self.model(x)


class Autocast(Plain):
    def answer(self, x, context):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(x).float()


class Gradients(Plain):
    def answer(self, x, context):
        with torch.enable_grad():
            return torch.autograd.grad(self.model(x.requires_grad_()).max(), x)[0]


class ChangesWeights(Plain):
    """The change comes once an engine serves."""

    def answer(self, x, context):
        if self.calls == _AMONG_THE_COMPARED:
            self.model.classifier.weight.neg_()
        return self.model(x)


class ReplacesModule(Plain):
    def answer(self, x, context):
        if self.calls == _AMONG_THE_COMPARED:
            self.model = Network().eval()
        return self.model(x)


class Hooks(Plain):
    def start(self, context):
        self.model.body.register_forward_hook(lambda _, __, found: setattr(self, "seen", found))

    def answer(self, x, context):
        return torch.cat([self.model(x), self.seen[:, :4]], dim=1)


class DropoutLeftOn(Plain):
    def start(self, context):
        self.model.body.append(torch.nn.Dropout())


class BranchesOnValues(Plain):
    class module(Network):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else -super().forward(x)


class Recommender(Plain):
    """Like DLRM: four bags of embeddings, and dense layers below and above them."""

    class module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = torch.nn.ModuleList(torch.nn.EmbeddingBag(10**5, 64) for _ in range(4))
            self.bottom, self.top = dense(16, 512, 256, 64), dense(320, 1024, 1024, 512, 2)

        def forward(self, x, ids, offsets):
            found = [bag(ids, offsets) for bag in self.bags]
            return 100 * self.top(torch.cat([self.bottom(x), *found], dim=1))

    def answer(self, x, context):
        """Scores 64 items for each request."""
        items = (x * torch.arange(1, 65)[:, None]).sin()
        ids = (items.abs() * 99999).long().flatten()
        return self.model(items, ids, torch.arange(0, len(ids), 16))[None]


def dense(*widths):
    layers = (torch.nn.Linear(widths[i], widths[i + 1]) for i in range(len(widths) - 1))
    return torch.nn.Sequential(*[one for layer in layers for one in (layer, torch.nn.ReLU())][:-1])


class Recurrent(Plain):
    """Classifies a packed pair of sequences with a bidirectional LSTM."""

    class module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(5000, 256)
            self.lstm = torch.nn.LSTM(256, 512, 2, bidirectional=True)
            self.classifier = torch.nn.Linear(1024, 3)

        def forward(self, ids, lengths):
            packed = rnn.pack_padded_sequence(self.words(ids), lengths, enforce_sorted=False)
            states, _ = rnn.pad_packed_sequence(self.lstm(packed)[0])
            return 200 * self.classifier(states.sum(0) / lengths[:, None])

    def answer(self, x, context):
        lengths = 8 + (x[0, :2].sin().abs() * 40).long()
        waves = (x[:, 2:4] * torch.arange(1, int(lengths.max()) + 1)[:, None]).sin()
        return self.model((waves.abs() * 4999).long(), lengths)[None]


class TextTower(Plain):
    """Calls CLIP by `get_text_features`, and never by its `forward`."""

    def module(self):
        import transformers

        return transformers.CLIPModel(transformers.CLIPConfig())

    def answer(self, x, context):
        found = self.model.get_text_features(input_ids=(x.sin().abs() * 40000).long())
        return getattr(found, "pooler_output", found)


class BranchesOnNumbers(Plain):
    class module(Network):
        def forward(self, x, level):
            return super().forward(x) if level > 0 else level * super().forward(x)

    def answer(self, x, context):
        return self.model(x, float(x[0, 0]))


class KeepsState(Plain):
    class module(Network):
        last = 0

        def forward(self, x):
            x, self.last = x + self.last, x.mean()
            return super().forward(x)


class ChangesInput(Plain):
    class module(Network):
        def forward(self, x):
            return super().forward(x.mul_(2))

    def answer(self, x, context):
        return torch.cat([self.model(x), x], dim=1)


class TakesArray(Plain):
    class module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = dense(16, 2048, 2048, 2048, 3)

        def forward(self, rows):
            return 200 * self.body(torch.from_numpy(rows.clip(-5, 5)))

    def answer(self, x, context):
        return self.model(x.numpy())


class TakesText(Plain):
    class module(Network):
        def forward(self, text):
            return super().forward(torch.tensor(json.loads(text)))

    def answer(self, x, context):
        return self.model(json.dumps(x.tolist()))


class Compiled(Plain):
    def __init__(self, context):
        from torch._inductor import aoti_load_package

        self.model = aoti_load_package(f"{context.system_properties['model_dir']}/model.pt2")


served = None


def handle(requests, context):
    global served
    if requests is None:
        served = globals()[context.model_yaml_config["handler"]["style"]](context)
        return None
    return served.handle(requests, context)
