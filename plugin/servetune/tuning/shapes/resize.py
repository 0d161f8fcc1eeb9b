"""Calls of any shape, made from recorded ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from servetune.backends.padded import padded
from servetune.traffic.layout import BATCH, Layout, Shapes, Sizes
from servetune.versions import zip_equal


def tiled(inputs: Sequence[Tensor], shapes: Shapes) -> list[Tensor]:
    """Cut or repeat each tensor along every axis."""
    result = []
    for tensor, shape in zip_equal(inputs, shapes):
        for dim, size in enumerate(shape):
            if tensor.shape[dim] != size:
                tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
        result.append(tensor.contiguous())
    return result


def _to_repeat(inputs: Sequence[Tensor], shapes: Shapes, mask: int | None) -> Sequence[Tensor]:
    """Without the first row's padding, which would land between real positions."""
    if mask is None or shapes[mask][1] <= inputs[mask].shape[1]:
        return inputs
    real, whole = inputs[mask][0] != 0, inputs[mask].shape
    return [t[:, real] if t.shape[:2] == whole and real.any() else t for t in inputs]


def resized(
    sources: Sequence[Sequence[Tensor]],
    layout: Layout,
    sizes: Sizes,
    mask: int | None,
    limits: Sequence[tuple[float, float]] = (),
) -> list[Tensor]:
    """One call of these sizes. Its rows come from different sources; some are padded."""
    shapes = layout.shapes(sizes)
    leading = [dims[:1] == (BATCH,) and dims.count(BATCH) == 1 for dims in layout.inputs.values()]
    if not any(leading):
        return tiled(sources[0], shapes)
    one = tuple((1, *s[1:]) if rows else s for s, rows in zip_equal(shapes, leading))
    count = min(sizes[layout.axes.index(BATCH)], len(sources))
    parts = [
        padded(source, one, mask, limits)
        if mask is not None and row % 2
        else tiled(_to_repeat(source, one, mask), one)
        for row, source in enumerate(sources[:count])
    ]
    columns = zip_equal(zip_equal(*parts), leading)
    return tiled([torch.cat(column) if rows else column[0] for column, rows in columns], shapes)
