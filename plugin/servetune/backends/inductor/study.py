"""What the calibration set says of a program: how each product is best computed."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from servetune.backends.inductor.lowering import Lowered
from servetune.backends.inductor.products import HALF, Choice, unfolded
from servetune.backends.inductor.program import (
    ATTENTION,
    CONVOLUTIONS,
    NORMS,
    Product,
    Program,
    kind,
)
from servetune.backends.interface import Order
from servetune.errors import ServeTuneError
from servetune.versions import zip_equal

_MOST_BATCHES = 128
_LARGEST_HALF = 65504 / 4
_LEAST_SHARE = 0.1  # of the largest layer's work, to be worth eight bits
_CLEARLY = 1.5
_FAVOUR = 4
_RANKED_ON = 8


class Study:
    def __init__(self, order: Order) -> None:
        self._order, self.program = order, Program(order.source)
        files = sorted(order.batches.iterdir())[:_MOST_BATCHES] if order.batches else []
        if not files:
            raise ServeTuneError("no recorded row is set aside for calibration yet")
        examples = list(zip_equal(order.inputs, self.program.example))
        self.batches = [
            [feed[name].to(like) for name, like in examples]
            for feed in map(safetensors.torch.load_file, files)
        ]

    def choices(self) -> dict[str, Choice]:
        recipe, peaks, timed = self._order.recipe, self._peaks, self._convolutions()
        eight = {p.name for p in self._quantizable()} if recipe.quantized else set()
        if recipe.quantized and not eight:
            raise ServeTuneError("the model has no linear layer that can be guarded in FP8")
        choices = {}
        for product in self.program.products:
            # Attention's mask is meant to be huge.
            most = 3 if kind(product.nodes[0]) == ATTENTION else None
            tensors = [t for node in product.nodes for t in (node, *node.all_input_nodes[:most])]
            if all(peaks[tensor] < _LARGEST_HALF for tensor in tensors):
                small = product.name in eight and product.name not in recipe.keep_float
                usual = self._in_eight_bits(product) if small else Choice(HALF)
                choices[product.name] = timed.get(product.name, usual)
        return choices

    def _in_eight_bits(self, layer: Product) -> Choice:
        """Beside that rounding, a residual stream loses nothing in 16 bits."""
        source, peaks = layer.input, self._peaks
        fits = kind(source) in NORMS and peaks[source.all_input_nodes[0]] < _LARGEST_HALF
        return Choice(HALF, peaks[source], half_stream=fits)

    @functools.cached_property
    def _peaks(self) -> dict[fx.Node, float]:
        """The largest magnitude in what the products and norms take and give."""
        nodes = [node for product in self.program.products for node in product.nodes]
        nodes += [node for node in self.program.nodes if kind(node) in NORMS]
        watched = {each for node in nodes for each in (node, *node.all_input_nodes)}
        found: dict[fx.Node, list[Tensor]] = defaultdict(list)

        def note(node: fx.Node, value: Any, _: object) -> None:
            if node in watched and isinstance(value, Tensor) and value.numel():
                found[node].append(value.float().abs().max())

        for batch in self.batches:
            self.program.run(batch, note)
        return defaultdict(float, {n: float(torch.stack(each).max()) for n, each in found.items()})

    def _quantizable(self) -> list[Product]:
        """Not a layer after attention: a kernel just to round its input costs what it saves."""
        seen, layers = self.program.seen, [p for p in self.program.products if p.is_layer]

        def sizes(layer: Product) -> tuple[int, int]:
            return seen[layer.input].shape[-1], sum(seen[node].shape[-1] for node in layer.nodes)

        work = {p: seen[p.input].shape.numel() * sizes(p)[1] for p in layers}
        return [
            layer
            for layer in layers
            if work[layer] >= _LEAST_SHARE * max(work.values())
            and not any(size % 16 for size in sizes(layer))
            and self.program.show_nan.issuperset(layer.nodes)
            and not layer.reads_attention
        ]

    def _convolutions(self) -> dict[str, Choice]:
        """The quickest way for each: for some, cuDNN has no good kernel in 16 bits."""
        found = {}

        def compare(node: Any, value: Any, arguments: Any) -> None:
            if kind(node) in CONVOLUTIONS and value.is_cuda and value.dtype == torch.float32:
                halves = tree_map_only(Tensor, _as_compiled, arguments)
                times = {
                    Choice(HALF): _gpu_ms(node.target, *halves),
                    Choice(): _gpu_ms(node.target, *arguments) * _CLEARLY,
                }
                if product := unfolded(node, self.program):
                    # Compiled, its copies merge; and lengths that are new cost it nothing more.
                    times[Choice(HALF, unfolded=True)] = _gpu_ms(product, *halves) / _FAVOUR
                found[node.name] = min(times, key=times.__getitem__)

        self.program.run(self.program.example, compare)
        return found

    def most_sensitive(self, seconds: float) -> list[str]:
        """The layers that can have eight bits, by how far each alone moves the outputs."""
        batches = self.batches[:_RANKED_ON]
        expected = [self.program.run(batch) for batch in batches]
        layers, harm = self._quantizable(), {}
        for done, layer in enumerate(layers):
            started = time.monotonic()
            lowered = Lowered(self.program, {layer.name: Choice(HALF, self._peaks[layer.input])})
            errors: list[float] = []
            for batch, outputs in zip(batches, expected):
                errors += map(_error, lowered.answer(batch), outputs)
                if not done and time.monotonic() - started > seconds / len(layers):
                    batches = batches[: len(errors) // len(outputs)]
                    break
            harm[layer.name] = sum(errors)
        return sorted(harm, key=lambda name: -harm[name])


def _error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.double(), expected.double()
    error = float((found - expected).square().sum() / (expected.square().sum() + 1e-30))
    return math.inf if math.isnan(error) else error


def _as_compiled(tensor: Tensor) -> Tensor:
    layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    return tensor.to(HALF, memory_format=layout)


def _gpu_ms(function: Any, args: Any, kwargs: Any) -> float:
    """The least of a few runs. The GPU is kept waiting, so that the host's time does not count."""
    times = []
    for _ in range(6):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(500_000)
        start.record()
        function(*args, **kwargs)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(min(times))
