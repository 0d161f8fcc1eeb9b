"""From an exported program to a package and its weights. It runs in a process of its own."""

from __future__ import annotations

import os
from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from servetune.backends.inductor.engine import DESCRIPTION, WEIGHTS, Description, beside
from servetune.backends.inductor.lowering import Lowered
from servetune.backends.inductor.packing_proof import find_packing
from servetune.backends.inductor.study import Study
from servetune.backends.interface import Order

# cuDNN's attention would plan its kernel anew for each shape, while a request waits.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def compile_package(order: Order) -> None:
    cache = order.converted.with_name("inductor")  # It goes when the build ends.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(cache / "triton"))
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS=str(order.threads))
    if order.device != "cpu":
        torch.cuda.set_device(order.device)
    study = Study(order)
    program, packing = study.program, find_packing(study.program, study.batches, order)
    if packing and (order.device == "cpu" or torch.cuda.get_device_capability() < (8, 0)):
        packing = packing.but(by_row=())  # FlashAttention has no kernel there
    lowered = Lowered(program, study.choices(), packing)
    example, varying = [t.contiguous() for t in program.example], list(program.varying)
    if packing:
        room = example[packing.mask].numel() - 1
        example.append(torch.arange(room, device=order.device))
        varying.append([0])
    _compile(lowered, example, varying, order)
    weights = {name: weight.to("cpu", copy=True) for name, weight in lowered.weights.items()}
    safetensors.torch.save_file(weights, beside(order.engine, WEIGHTS))
    tensors = (program.seen[node] for node in (*program.inputs, *program.outputs))
    description = Description(
        inputs=order.inputs,
        outputs=order.outputs,
        dtypes=tuple(str(tensor.dtype).removeprefix("torch.") for tensor in tensors),
        weights=tuple(weights),
        packing=packing,
    )
    beside(order.engine, DESCRIPTION).write_text(description.model_dump_json())


def _compile(
    lowered: Lowered, example: Sequence[Tensor], varying: Sequence[Sequence[int]], order: Order
) -> None:
    from torch._inductor import aoti_compile_and_package, config

    # Tied weights would count as one input.
    inputs = (*example, *(weight.clone() for weight in lowered.weights.values()))
    shapes = [dict.fromkeys(dims, torch.export.Dim.AUTO) or None for dims in varying]
    shapes += [None] * len(lowered.weights)
    options = {
        "force_layout_optimization": True,  # channels last, also where shapes vary
        "aot_inductor.compile_wrapper_opt_level": "O0",  # a graph replays none of it
        "aot_inductor.precompile_headers": False,
    }
    # To choose the host's vector instructions, it would start a compiler and a Python for each set.
    scalar = config.patch({"cpp.vec_isa_ok": False})
    with scalar, torch.no_grad(), sdpa_kernel(_ATTENTION):
        with sdpa_kernel(SDPBackend.MATH):  # as in the first export, which the conditions are of
            exported = torch.export.export(
                lowered, inputs, dynamic_shapes=(tuple(shapes),), strict=False
            )
        aoti_compile_and_package(exported, package_path=str(order.engine), inductor_configs=options)
