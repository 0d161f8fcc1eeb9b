"""A changed module is noticed before the next answer, and the watch does the module no harm."""

import copy
import dataclasses
import io
import pickle
import random
import threading
import warnings
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from servetune.model.watch import CHANGED, TRAINING, Watch


@dataclasses.dataclass
class Config:
    gain: float = 1.0


class Block(nn.Module):
    sign = 1

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.scale, self.shifts = torch.ones(8), [torch.zeros(8)]
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        x = self.norm(self.linear(x - self.mean)) * self.scale + self.shifts[0]
        return nn.functional.dropout(x, 0.5, self.training)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.cfg, self.names = Config(), SimpleNamespace(top=3), ["a"]
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x)


X = torch.linspace(-1, 1, 16).reshape(2, 8)


@pytest.fixture
def net():
    return Net().eval()


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data: sizes.append(len(data)) or crc32(data))
    return sizes


def setting(owner, name, value):
    """Makes a change, and returns what undoes it."""
    before = getattr(owner, name, setting)
    setattr(owner, name, value)
    return lambda: delattr(owner, name) if before is setting else setattr(owner, name, before)


def deleting(owner, name):
    before = getattr(owner, name)
    delattr(owner, name)
    return lambda: setattr(owner, name, before)


def poking(shape_range):
    """One element, which no sample of the tensor would be likely to hold."""
    before = shape_range().view(-1)[5].clone()
    shape_range().view(-1)[5] += 1
    return lambda: shape_range().view(-1)[5].copy_(before)


def training(module):
    module.train()
    return module.eval


def inserting(blocks):
    blocks.insert(1, nn.ReLU())
    return lambda: blocks.pop(1)


CHANGES = {
    "a tensor attribute is replaced": lambda n: setting(n.blocks[0], "scale", torch.zeros(8)),
    "a tensor attribute is written": lambda n: poking(lambda: n.blocks[0].scale),
    "a tensor in a list is written": lambda n: poking(lambda: n.blocks[0].shifts[0]),
    "an attribute is added": lambda n: setting(n.blocks[1], "bonus", 2),
    "an attribute is deleted": lambda n: deleting(n.blocks[1], "scale"),
    "a class's default is overridden": lambda n: setting(n.blocks[1], "sign", -1),
    "an attribute of torch's layer": lambda n: setting(n.blocks[0].norm, "eps", 1.0),
    "a config": lambda n: setting(n.config, "gain", 2.0),
    "a child's forward": lambda n: setting(n.blocks[0].linear, "forward", abs),
    "a child": lambda n: setting(n.blocks[0], "norm", nn.Identity()),
    "a child is inserted": lambda n: inserting(n.blocks),
    "a parameter": lambda n: setting(n.blocks[0].norm, "bias", nn.Parameter(torch.ones(8))),
    "a buffer": lambda n: setting(n.blocks[0], "mean", torch.ones(8)),
    "a parameter's data": lambda n: poking(lambda: n.blocks[0].linear.weight.data),
    "a buffer's data": lambda n: poking(lambda: n.blocks[0].mean.data),
    "a tensor attribute's data": lambda n: poking(lambda: n.blocks[0].scale.data),
    "data in the state dict": lambda n: poking(lambda: n.state_dict()["blocks.1.norm.bias"].data),
    "data is assigned": lambda n: setting(n.blocks[0].norm.bias, "data", torch.ones(8)),
    "a child with functional dropout trains": lambda n: training(n.blocks[1]),
    "a hook": lambda n: n.blocks[0].register_forward_hook(lambda *_: X).remove,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed_at_once_and_forgiven_when_undone(net, change):
    watch = Watch(net)
    assert watch.check() is None
    undo = change(net)
    assert watch.check()
    undo()
    assert watch.check() is watch.inspect() is watch.lasting is None


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_epoch_shows_a_change_that_was_undone_unseen(net, change):
    watch = Watch(net)
    epoch = watch.epoch
    change(net)()
    assert watch.epoch != epoch


def test_in_any_order_the_verdict_is_whether_a_change_is_in_force(net):
    watch, draw = Watch(net), random.Random(0)
    apart = [c for name, c in CHANGES.items() if "data" in name or "config" in name]
    apart += [CHANGES["an attribute is added"], CHANGES["a child's forward"]]
    for _ in range(60):
        undos = [change(net) for change in draw.sample(apart, draw.randint(1, 3))]
        draw.shuffle(undos)
        for undo in undos:
            assert draw.choice([watch.check, watch.inspect, lambda: True])()
            undo()
        assert watch.check() is None


def test_what_cannot_tell_is_compared_on_each_call(net):
    watch = Watch(net)
    net.names.append("b")
    assert "attribute names differs" in watch.check()
    net.names.pop()
    net.cfg.top = 4
    assert "attribute cfg.top differs" in watch.check()


def test_a_call_with_other_parameters_is_noticed(net):
    watch, seen = Watch(net), []
    net.register_forward_pre_hook(lambda *_: seen.append(watch.check()))
    torch.func.functional_call(net, {"blocks.0.norm.bias": torch.ones(8)}, (X,))
    assert seen == [CHANGED] and watch.check() is None


def test_data_that_is_kept_and_written_later_is_noticed(net):
    watch, bias, staged = Watch(net), net.blocks[0].norm.bias, torch.zeros(8)
    kept = bias.data[2:]
    assert watch.inspect() is None
    kept += 1
    assert watch.check() == CHANGED
    bias.data = staged
    assert watch.check() is None
    staged += 1
    assert watch.check() == CHANGED


def test_data_of_a_module_loaded_in_inference_mode():
    with torch.inference_mode():
        net = Net().eval()
        watch = Watch(net)
        undo = poking(lambda: net.blocks[0].linear.weight.data)
        assert watch.check() == CHANGED
        undo()
        assert watch.check() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["scripted", "loaded", "traced"])
def test_torchscript(form):
    block = Block().eval()
    block = torch.jit.trace(block, X) if form == "traced" else torch.jit.script(block)
    if form == "loaded":
        block = torch.jit.load(io.BytesIO(block.save_to_buffer()))
    watch = Watch(block)
    epoch = watch.epoch
    block.eval().to("cpu")(X)
    assert watch.inspect() is None and watch.epoch == epoch
    block.train()
    assert watch.check() == TRAINING
    block.eval()
    changes = [lambda: poking(lambda: block.linear.weight.data), lambda: training(block.norm)]
    if form != "traced":
        changes += [lambda: setting(block, "scale", -X[0]), lambda: poking(lambda: block.scale)]
    for change in changes:
        undo = change()
        assert watch.check()
        undo()
        assert watch.check() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_late_eval_counts_only_where_the_code_asks_for_the_mode():
    frozen = torch.jit.freeze(torch.jit.script(Block().eval()))
    modules = [frozen, torch.jit.script(nn.Linear(8, 8)), torch.jit.script(Block()), Net().eval()]
    modules[-1].blocks.train()
    watches = [*map(Watch, modules)]
    for module in modules:
        module.eval()
    assert [watch.inspect() is None for watch in watches] == [True, True, False, False]


class Caches(nn.Module):
    """Keeps a table for the longest input so far, and holds a flag while it runs."""

    def __init__(self):
        super().__init__()
        self.busy, self.table = False, torch.arange(1.0)
        self.rnn = nn.LSTM(8, 8)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.normed = nn.utils.weight_norm(nn.Linear(8, 8))

    def forward(self, x):
        self.busy = True
        if len(self.table) < len(x):
            self.table = torch.arange(float(len(x)))
        self.last_shape = x.shape
        self.rnn.flatten_parameters()
        x = self.normed(self.rnn(x)[0]) + self.table[: len(x), None] + self.normed.bias.data
        self.busy = False
        return x


def test_harmless_habits_cost_no_checksum_and_leave_the_epoch(bytes_read):
    net = nn.Sequential(Net(), Caches()).eval()
    net.append(nn.Linear(8, 8))  # in training mode until the first request
    watch, bias = Watch(net), net[2].bias
    epoch = watch.epoch
    bytes_read.clear()
    for rows in (2, 3, 1):
        net.eval().to("cpu").float().requires_grad_(False)
        net[0].names, net[0].config.gain = ["a"], 1.0
        net[0].blocks[0].mean = net[0].blocks[0].mean.to("cpu")
        bias.data = bias.data.to("cpu")
        assert sum(p.data.sum() for p in net.parameters()).isfinite()
        with torch.inference_mode():
            net(torch.ones(rows, 8))
        assert watch.check() is None
    assert not bytes_read
    assert watch.inspect() is None and watch.epoch == epoch


def test_a_handler_that_writes_what_the_module_caches_is_noticed():
    net = Caches().eval()
    watch = Watch(net)
    net(X)
    net.table = -net.table
    assert "attribute table differs" in watch.check()


def test_writing_the_same_values_costs_only_their_checksums(net, bytes_read):
    watch, block = Watch(net), net.blocks[0]
    bytes_read.clear()
    block.scale = torch.ones(8)
    block.norm.bias.data.zero_()
    assert watch.check() is watch.check() is None and bytes_read == [32, 32]
    block.scale += 1
    assert watch.check() == CHANGED


@pytest.fixture
def large(monkeypatch):
    """Four times what the background reads in a turn."""
    monkeypatch.setattr("servetune.model.contents.SLICE", 2**18, raising=False)
    monkeypatch.setattr("servetune.model.contents.AT_ONCE", 2**16, raising=False)
    return nn.Conv2d(256, 256, 2, bias=False).eval()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_write_that_nothing_tells_of_is_found_in_bounded_slices(large, bytes_read, layout):
    values = large.to(memory_format=layout).weight.detach().numpy()
    watch = Watch(large)
    epoch = watch.epoch
    values[201, 77, 1, 0] += 1
    for _ in range(5):
        bytes_read.clear()
        watch.inspect()
        assert sum(bytes_read) <= 2**18
    assert watch.check() == watch.lasting == CHANGED and watch.epoch != epoch


def test_a_large_change_that_is_undone_is_proven_in_the_background(large, bytes_read):
    watch = Watch(large)
    poking(lambda: large.weight.data)()
    bytes_read.clear()
    assert watch.check() == CHANGED and not bytes_read
    assert [watch.inspect() for _ in range(3)] == [CHANGED, CHANGED, None]


def test_writes_that_go_round_setattr_are_found_in_the_background(net, monkeypatch):
    watch = Watch(net)
    assert watch.check() is None
    vars(net.blocks[0].norm)["eps"] = 1.0
    assert "norm.eps differs" in watch.inspect() and watch.lasting is None
    assert watch.inspect() == watch.lasting
    net.blocks[1].shifts[0] = torch.ones(8)
    vars(net.blocks[0].norm)["eps"] = 1e-5
    assert "1.shifts differs" in watch.inspect()
    monkeypatch.setattr(Block, "forward", lambda self, x: x)
    assert watch.inspect() == CHANGED


def test_checks_from_another_thread_hide_no_change(net):
    watch, done = Watch(net), threading.Event()

    def look():
        while not done.is_set():
            watch.inspect()

    thread = threading.Thread(target=look)
    thread.start()
    try:
        for change in [*CHANGES.values()] * 3:
            undo = change(net)
            assert watch.check()
            undo()
            assert watch.check() is None
    finally:
        done.set()
        thread.join()


def test_sparse_and_odd_tensors_are_watched_too(net):
    net.odd = [torch.tensor(True), torch.empty(0, 3), X.bfloat16().T, X[0].expand(3, 8)]
    net.graph = torch.eye(3).to_sparse()
    watch = Watch(net)
    assert watch.inspect(whole=True) is None
    net.graph.mul_(2)
    assert watch.check() == CHANGED


def test_data_still_hides_a_write_from_autograd(net):
    watch, weight = Watch(net), net.blocks[0].linear.weight
    loss = (weight * weight).sum()
    weight.data.mul_(2)
    loss.backward()
    assert watch.check() == CHANGED and type(weight.data) is torch.Tensor


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_watched_module_is_copied_saved_and_traced_as_before(net):
    block = net.blocks[0]
    names, expected = [set(vars(layer)) for layer in net.modules()], block(X)
    watch = Watch(net)
    assert [set(vars(layer)) for layer in net.modules()] == names and type(block) is Block
    twins = [copy.deepcopy(block), pickle.loads(pickle.dumps(block)), torch.jit.script(block)]
    twins += [torch.jit.trace(block, X), torch.export.export(block, (X,)).module()]
    assert b"servetune" not in pickle.dumps(net)
    assert all(twin(X).equal(expected) for twin in twins)
    twins[0].train().linear.weight.data.zero_()
    assert watch.inspect() is None


def test_a_module_that_writes_and_reads_data_compiles_to_one_graph():
    class Notes(nn.Linear):
        def forward(self, x):
            self.rows = len(x)
            return super().forward(x) + self.bias.data

    watched, graphs = Notes(8, 8), []
    watch = Watch(watched)
    for module in (watched, Notes(8, 8)):
        compiled = torch.compile(module, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
        assert compiled(X).equal(module(X)) and module.rows == 2
    assert 1 <= len(graphs) <= 2 and watch.inspect() is None


def test_edits_inside_arrays_containers_and_unregistered_layers_are_found(net):
    net.offset, net.gains, net.options = np.zeros(3), [1.0] * 20, {"a": {"b": 1}}
    net.spare, net.cache = [nn.Linear(2, 2)], {"a": [1]}
    watch = Watch(net)
    net.cache["b"] = [2]
    assert watch.inspect() is None
    for holder, key in ((net.offset, 0), (net.gains, 5), (net.options["a"], "b")):
        holder[key] += 1
        assert watch.inspect()
        holder[key] -= 1
        assert watch.inspect() is None
    net.spare[0].bias.data.add_(1)
    assert watch.check() == CHANGED


def test_a_tensor_that_forward_replaces_by_one_like_it_is_no_cache():
    class Enrols(Block):
        def forward(self, x):
            self.scale = x.mean(0)

    watch = Watch(module := Enrols().eval())
    module(X)
    assert watch.check() == CHANGED


def test_an_attribute_that_loads_itself_is_loaded_once():
    class Lazy(nn.Linear):
        def __getattr__(self, name):
            if name != "table":
                return super().__getattr__(name)
            loads.append(name)
            self.table = 7
            return 7

    loads = []
    watch = Watch(module := Lazy(2, 2).eval())
    assert module.table == 7 and len(loads) == 1 and watch.check()


def test_the_epoch_counts_writes_to_a_module_that_has_changed_for_good():
    watch = Watch(module := nn.Linear(2, 2).requires_grad_(False).eval())
    watch.end()
    before = watch.epoch
    module.bias += 1
    assert watch.epoch != before
