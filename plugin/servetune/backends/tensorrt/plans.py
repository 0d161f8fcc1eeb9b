"""The plans of one engine, of which a call takes the one with the tightest profile."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch

from servetune.backends.cuda.engine import Binding
from servetune.backends.cuda.streams import streams_of
from servetune.backends.tensorrt.engine import LoadedEngine, enqueue, load_weights, plan_paths
from servetune.backends.tensorrt.library import is_rtx, trt
from servetune.traffic.counts import MAX_SHAPES
from servetune.traffic.layout import Shapes
from servetune.traffic.profile import tightest
from servetune.versions import zip_equal


class Plans:
    """See `CudaEngine`."""

    def __init__(self, main: Path, device: str) -> None:
        with torch.cuda.device(device), torch.inference_mode(False):
            self.device = torch.device("cuda", torch.cuda.current_device())
            weights = load_weights(main, streams_of(self.device).main)
            self._plans = [LoadedEngine(path, weights) for path in plan_paths(main) or [main]]
        first = self._plans[0]
        self.input_names, self.output_names = first.inputs, first.outputs
        self.dtypes = [first.dtypes[name] for name in (*first.inputs, *first.outputs)]
        self._owners = [(p, index) for p in self._plans for index in range(len(p.profiles))]
        self._contexts: dict[int, trt.IExecutionContext] = {}
        names, profiles = first.inputs, [plan.profiles[index] for plan, index in self._owners]
        self._profile_for = functools.lru_cache(MAX_SHAPES)(
            lambda shapes: tightest(profiles, dict(zip_equal(names, shapes)))
        )

    def prepare(self, fixed: Collection[Shapes]) -> None:
        """A profile that is just one fixed shape needs no context besides that of its binding."""
        plain = {}
        for number, (plan, index) in enumerate(self._owners):
            least, _, most = zip_equal(*plan.profiles[index].values())
            if least != most or most not in fixed:
                plain[number] = plan, index
        needed = max([1, *(plan.scratch_bytes(index) for plan, index in plain.values())])
        self._scratch = torch.empty(needed, dtype=torch.uint8, device=self.device)
        for number, (plan, index) in plain.items():
            context = plan.context(index, streams_of(self.device).main, specialize=False)
            context.set_device_memory(self._scratch.data_ptr(), needed)
            self._contexts[number] = context

    def takes(self, shapes: Shapes) -> bool:
        return self._profile_for(shapes) is not None

    def enqueue(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes, stream: torch.cuda.Stream
    ) -> list[torch.Tensor]:
        number = self._profile_for(shapes)
        assert number is not None
        outputs = self._owners[number][0].bind(self._contexts[number], inputs)
        enqueue(self._contexts[number], stream)
        return outputs

    def bind(self, inputs: Sequence[torch.Tensor], stream: torch.cuda.Stream) -> FixedContext:
        number = self._profile_for(tuple(tensor.shape for tensor in inputs))
        assert number is not None
        return FixedContext(*self._owners[number], inputs, stream)

    def save_cache(self, folder: Path) -> None:
        for plan in self._plans:
            plan.save_kernels(folder)

    def free(self) -> Iterator[None]:
        self._owners.clear()
        while self._contexts:
            self._contexts.popitem()
            yield
        while self._plans:
            yield from self._plans.pop().free()
        del self._scratch


class FixedContext(Binding):
    """TensorRT forbids changing a captured context, so each has one to itself."""

    def __init__(
        self,
        plan: LoadedEngine,
        profile: int,
        inputs: Sequence[torch.Tensor],
        stream: torch.cuda.Stream,
    ) -> None:
        self._context = plan.context(profile, stream, specialize=True)
        self.outputs = plan.bind(self._context, inputs)
        self.scratch_bytes = max(1, self._context.update_device_memory_size_for_shapes())
        self._scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=stream.device)
        self._context.set_device_memory(self._scratch.data_ptr(), self.scratch_bytes)

    def enqueue(self, stream: torch.cuda.Stream, way: int = 0) -> None:
        enqueue(self._context, stream)

    def is_capturable(self, stream: torch.cuda.Stream) -> bool:
        """Only TensorRT-RTX can be asked."""
        return self._context.is_stream_capturable(stream.cuda_stream) if is_rtx() else True
