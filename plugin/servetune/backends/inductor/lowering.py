"""A program with its products in fewer bits and its rows packed. All else stays in 32 bits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from servetune.backends.inductor.packing import Packing
from servetune.backends.inductor.products import HALF, Choice, halved, layer_weights
from servetune.backends.inductor.program import Program, is_filter
from servetune.backends.inductor.running import Run
from servetune.versions import zip_equal


class Lowered(nn.Module):
    """It takes the inputs, the slots if it packs, and then the values of `weights`."""

    def __init__(
        self, program: Program, choices: Mapping[str, Choice], packing: Packing | None = None
    ) -> None:
        super().__init__()
        self._program, self._packing = program, packing
        self._choices = {
            node: choices.get(product.name, Choice())
            for node, product in program.product_of.items()
        }
        self.weights = {name: w.detach().contiguous() for name, w in self._find_weights()}

    def _find_weights(self) -> Iterator[tuple[str, Tensor]]:
        program, layers = self._program, set[fx.Node]()
        for product in program.products:
            if product.is_layer:
                layers.update(product.nodes)
                yield from layer_weights(program, product, self._choices[product.nodes[0]])
        for node in program.seen:
            users = [u for u in node.users if u not in program.constants and u not in layers]
            if node in program.constants and users:
                value = program.constant(node)
                if all(self._choices.get(user, Choice()).dtype == HALF for user in users):
                    value = halved(value)
                if value.device == program.example[0].device:
                    yield node.name, value.permute(0, 2, 3, 1) if is_filter(node) else value

    def answer(self, inputs: Sequence[Tensor], room: int = 0) -> tuple[Tensor, ...]:
        slots = [torch.arange(room, device=inputs[0].device)] if self._packing else []
        with torch.no_grad():
            return self.forward(*inputs, *slots, *self.weights.values())

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = len(tensors) - len(self.weights)
        weights = dict(zip_equal(self.weights, tensors[given:]))
        return Run(self._program, self._choices, self._packing, tensors[:given], weights).outputs()
