"""A deserialized TensorRT engine, and execution contexts for it."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch

from servetune.backends.cuda.streams import streams_of
from servetune.backends.tensorrt.library import describe, is_rtx, logger, trt
from servetune.errors import ServeTuneError
from servetune.traffic.profile import Profile
from servetune.versions import zip_equal

_KERNEL_CACHE = ".kernels"


def _torch_dtype(dtype: trt.DataType) -> torch.dtype:
    return {
        trt.DataType.FLOAT: torch.float32,
        trt.DataType.HALF: torch.float16,
        trt.DataType.BF16: torch.bfloat16,
        trt.DataType.INT8: torch.int8,
        trt.DataType.UINT8: torch.uint8,
        trt.DataType.INT32: torch.int32,
        trt.DataType.INT64: torch.int64,
        trt.DataType.BOOL: torch.bool,
    }[dtype]


def plan_path(main: Path, number: int) -> Path:
    """An engine may be several plans of the same network, each with profiles of its own."""
    return main.with_name(f"{main.name}.{number}") if number else main


def plan_paths(main: Path) -> list[Path]:
    return list(itertools.takewhile(Path.exists, (plan_path(main, n) for n in itertools.count())))


def weights_path(main: Path) -> Path:
    """The weights that an engine's plans share, if any."""
    return main.with_name(f"{main.name}.weights")


def load_weights(main: Path, stream: torch.cuda.Stream) -> dict[str, torch.Tensor]:
    """Copied on a stream of their own, so that no request queues behind them."""
    path = weights_path(main)
    stored = safetensors.torch.load_file(path) if path.exists() else {}
    with torch.cuda.stream(stream):
        return {name: data.to(stream.device) for name, data in stored.items()}


class LoadedEngine:
    """Lives on the CUDA device that is current when it is made."""

    def __init__(self, plan: Path, weights: Mapping[str, torch.Tensor] = {}) -> None:
        self._runtime = trt.Runtime(logger())
        self._cache_name = plan.name + _KERNEL_CACHE
        # Mapped, not read: freeing so large a `bytes` would hold the interpreter.
        with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            engine = self._engine = self._runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise ServeTuneError(
                f"{describe()} cannot load this engine on {torch.cuda.get_device_name()}. "
                "Build it again with this library, or install one that supports this GPU."
            )
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._weights = {name: weights[name] for name in names if name in weights}
        names = [name for name in names if name not in weights]
        self.inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        for name in self.inputs:
            if engine.is_shape_inference_io(name):
                raise ServeTuneError(
                    f"The values of input {name!r} decide a shape, which TensorRT cannot do "
                    "without a trip to the host. Pass that number as a Python int instead."
                )
        self.dtypes = {name: _torch_dtype(engine.get_tensor_dtype(name)) for name in names}
        self.profiles = [
            Profile({name: engine.get_tensor_profile_shape(name, index) for name in self.inputs})
            for index in range(engine.num_optimization_profiles)
        ]
        if is_rtx():
            self._kernels: trt.IRuntimeCache | None = None
            self._configs: dict[bool, trt.IRuntimeConfig] = {}
            self._configure_compiler(plan.with_name(self._cache_name))

    def _configure_compiler(self, cache: Path) -> None:
        """TensorRT-RTX compiles kernels at load. A request must never be the one to wait."""
        assert is_rtx()
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        for specialize in (False, True):
            config = self._configs[specialize] = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(
                trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
            config.dynamic_shapes_kernel_specialization_strategy = (
                strategies.EAGER if specialize else strategies.NONE
            )
            if self._kernels is None:
                self._kernels = config.create_runtime_cache()
                if cache.is_file() and not self._kernels.deserialize(cache.read_bytes()):
                    self._kernels.reset()
            config.set_runtime_cache(self._kernels)

    def save_kernels(self, folder: Path) -> None:
        if is_rtx() and self._kernels is not None:
            (folder / self._cache_name).write_bytes(bytes(self._kernels.serialize()))

    def scratch_bytes(self, profile: int) -> int:
        return int(self._engine.get_device_memory_size_for_profile_v2(profile))

    def context(
        self, profile: int, stream: torch.cuda.Stream, *, specialize: bool
    ) -> trt.IExecutionContext:
        """A new context with no scratch memory. With `specialize`, it will see one shape."""
        if is_rtx():
            context = self._engine.create_execution_context(self._configs[specialize])
        else:
            managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._engine.create_execution_context(managed)
        if context is None:
            raise ServeTuneError("TensorRT could not create a context. Free some GPU memory.")
        if profile and not context.set_optimization_profile_async(profile, stream.cuda_stream):
            raise ServeTuneError(f"TensorRT could not select profile {profile}. See the log.")
        for name, data in self._weights.items():
            context.set_tensor_address(name, data.data_ptr())
        stream.synchronize()
        return context

    def bind(
        self, context: trt.IExecutionContext, inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Point the context at contiguous `inputs` and at new outputs, which are returned."""
        for name, tensor in zip_equal(self.inputs, inputs):
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise ServeTuneError(f"TensorRT rejects shape {tuple(tensor.shape)} for {name}.")
            context.set_tensor_address(name, tensor.data_ptr())
        outputs = []
        for name in self.outputs:
            shape = tuple(context.get_tensor_shape(name))
            if any(size < 0 for size in shape):
                raise ServeTuneError(f"The shape of output {name!r} depends on the values.")
            outputs.append(torch.empty(shape, dtype=self.dtypes[name], device=inputs[0].device))
            context.set_tensor_address(name, outputs[-1].data_ptr())
        return outputs

    def free(self) -> Iterator[None]:
        """Let go of one part at a time. Its contexts must be gone."""
        if is_rtx():
            self._configs.clear()
            self._kernels = None
        yield
        del self._engine
        yield


def enqueue(context: trt.IExecutionContext, stream: torch.cuda.Stream) -> None:
    """Run the engine after the work on `stream`, and before what is put there next."""
    if stream.cuda_stream:
        done = context.execute_async_v3(stream.cuda_stream)
    else:  # Given the default stream, TensorRT would synchronize the whole device.
        own = streams_of(stream.device).calls
        own.wait_stream(stream)
        done = context.execute_async_v3(own.cuda_stream)
        stream.wait_stream(own)
    if not done:
        raise ServeTuneError("TensorRT could not run the engine. See the log.")
