"""The ways in which one product may be computed, and the weights that each way takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from servetune.backends.inductor.program import Product, Program, arguments_of, kind
from servetune.versions import zip_equal

HALF, EIGHT = torch.float16, torch.float8_e4m3fn

_LARGEST = 448.0  # in eight bits
_HEADROOM = 8  # over the largest calibrated activation. It costs a float no precision.


class Choice(NamedTuple):
    dtype: torch.dtype = torch.float32
    peak: float | None = None
    """Of a layer's input, if that and its weights are to have eight bits."""
    unfolded: bool = False
    """A convolution that is computed as `unfolded` says."""
    half_stream: bool = False
    """It reads a norm, whose own input is kept in 16 bits."""


def halved(value: Any) -> Any:
    return value.to(HALF) if isinstance(value, Tensor) and value.dtype == torch.float32 else value


def layer_weights(
    program: Program, product: Product, choice: Choice
) -> Iterator[tuple[str, Tensor]]:
    matrices = [program.constant(node.args[1]) for node in product.nodes]
    biases = [arguments_of(node)["bias"] for node in product.nodes]
    matrix = torch.cat(matrices)
    if any(biases):
        joined = [
            program.constant(bias).expand(len(own)) if bias else own.new_zeros(len(own))
            for own, bias in zip_equal(matrices, biases)
        ]
        yield f"{product.name}.bias", torch.cat(joined).to(choice.dtype)
    if choice.peak is None:
        yield f"{product.name}.matrix", matrix.to(choice.dtype)
    else:
        step = matrix.abs().max().clamp(min=1e-12) / _LARGEST
        yield f"{product.name}.matrix", (matrix / step).to(EIGHT)
        yield f"{product.name}.step", step
        yield f"{product.name}.input_step", step.new_tensor(_input_step(choice.peak))


def _input_step(peak: float) -> float:
    return max(peak, 1e-12) * _HEADROOM / _LARGEST


def linear(x: Tensor, name: str, choice: Choice, weights: Mapping[str, Tensor]) -> Tensor:
    """In eight bits, what would saturate becomes NaN, which the guard on the outputs finds."""
    matrix, bias = weights[f"{name}.matrix"], weights.get(f"{name}.bias")
    if choice.peak is None:
        return functional.linear(x.to(choice.dtype), matrix, bias)
    scaled = x.reshape(-1, x.shape[-1]).float() * (1 / _input_step(choice.peak))
    small = torch.where(scaled.abs() <= _LARGEST, scaled, torch.nan).to(EIGHT)
    steps = weights[f"{name}.input_step"], weights[f"{name}.step"]
    product = torch._scaled_mm(small, matrix.t(), *steps, bias, out_dtype=HALF, use_fast_accum=True)
    return product.reshape(*x.shape[:-1], len(matrix))


def gelu_after(product: Product, choice: Choice) -> fx.Node | None:
    """Its only reader, if that is a GELU which cuBLAS can compute with it."""
    node, *others = product.nodes
    plain = choice == Choice(HALF) and not others and arguments_of(node)["bias"]
    return next(iter(node.users)) if plain and [*map(kind, node.users)] == ["gelu"] else None


def linear_gelu(x: Tensor, name: str, weights: Mapping[str, Tensor]) -> Tensor:
    """On a GPU that is GELU's form with tanh, which is within 0.0005 of the other."""
    matrix, lines = weights[f"{name}.matrix"], x.to(HALF).reshape(-1, x.shape[-1])
    found = torch._addmm_activation(weights[f"{name}.bias"], lines, matrix.t(), use_gelu=True)
    return found.reshape(*x.shape[:-1], len(matrix))


def quick_gelu(x: Tensor) -> Tensor:
    """The form with tanh, written with a sigmoid: erf would take longer than the memory does."""
    return x * torch.sigmoid(x * (1.5957691 + 0.0713548 * x * x))


def unfolded(node: Any, program: Program) -> Any:
    """A function that computes this convolution as a matrix product, if there is one."""
    rank = len(program.seen[node].shape)
    if node.target is torch.ops.aten.conv1d.default and rank == 3:
        return unfolded_conv1d
    if node.target is torch.ops.aten.conv2d.default and rank == 4:
        given = arguments_of(node)
        size = list(program.seen[given["weight"]].shape[2:])
        plain = not any(given["padding"]) and max(*given["dilation"], given["groups"]) == 1
        # Exporting it would assume of a size that varies whether it is a multiple.
        plain = plain and all(isinstance(n, int) for n in given["input"].meta["val"].shape[2:])
        return patch_conv2d if plain and list(given["stride"]) == size != [1, 1] else None
    return None


def patch_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
    """Where the windows tile the image, as in a vision transformer."""
    height, width = weight.shape[2:]
    down, across = x.shape[2] // height, x.shape[3] // width
    x = x[:, :, : down * height, : across * width]
    patches = x.unflatten(3, (across, width)).unflatten(2, (down, height))
    rows = patches.permute(0, 2, 4, 3, 5, 1).flatten(3)
    return functional.linear(rows, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def unfolded_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """cuDNN plans anew for each length, and runs groups one by one."""
    filters, channels, width = weight.shape
    padded = functional.pad(x.transpose(1, 2), (0, 0, padding[0], padding[0]))
    count = (padded.shape[1] - dilation[0] * (width - 1) - 1) // stride[0] + 1
    starts, taps = (torch.arange(size, device=x.device) for size in (count, width))
    windows = padded[:, starts[:, None] * stride[0] + taps * dilation[0]]
    rows = windows.unflatten(3, (groups, channels)).permute(3, 0, 1, 2, 4)
    matrices = weight.transpose(1, 2).reshape(groups, filters // groups, width * channels)
    found = rows.reshape(groups, -1, width * channels) @ matrices.transpose(1, 2)
    found = found.transpose(0, 1).reshape(x.shape[0], count, filters)
    return (found if bias is None else found + bias).transpose(1, 2)
