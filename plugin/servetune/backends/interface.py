"""What a backend is given, and what it must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from servetune.backends.options import BuildOptions
from servetune.data import Data
from servetune.errors import Refusal, ServeTuneError, Untunable

if TYPE_CHECKING:
    import torch

PRECISIONS = "fp32", "fp16", "bf16", "int8", "fp8"


class Recipe(NamedTuple):
    """How to make one candidate. No two backends have the same label, but for plain precisions."""

    label: str
    precision: str
    cost: float = 1
    """An estimate of its build, where writing a precision into the graph is 1."""
    calibrated: bool = False
    """It needs the range of each activation."""
    reads_batches: bool = False
    """It calibrates for itself, in a process of its own."""
    levelled: Literal["balanced", "smoothed"] | None = None
    """How channels of uneven size are levelled before they are quantized."""
    shares_scales: bool = False
    """It is quickest with one scale for a whole tensor, which is right for a call of one row."""
    keep_float: tuple[str, ...] = ()
    style: tuple[str, ...] = ()
    """Words that only its backend knows."""
    unless: tuple[str, ...] = ()
    """Not worth trying once its backend has passed the gate in one of these precisions."""
    impossible: str | None = None

    @property
    def quantized(self) -> bool:
        return self.precision in ("int8", "fp8")


class Source(Protocol):
    """The model. Each form is made when first asked for, and raises Untunable if it cannot be."""

    device: torch.device

    @property
    def has_few_lines(self) -> bool:
        """Whether a usual call has so few rows and tokens that products wait for their weights."""

    @property
    def module(self) -> torch.nn.Module: ...

    @property
    def program(self) -> Path:
        """A file of `torch.export`."""

    @property
    def graph(self) -> Path:
        """A float ONNX model."""


class Callee(NamedTuple):
    """The served module and one way of calling it, for a backend that `needs` nothing else."""

    read: Callable[[Callable[[torch.nn.Module], torch.nn.Module]], torch.nn.Module]
    """What a function makes of the module, while that is as it was loaded."""
    call: Callable[[torch.nn.Module, Sequence[torch.Tensor]], list[torch.Tensor]]
    """Calls a copy of it."""
    input_names: Sequence[str]
    output_names: Sequence[str]
    dtypes: Sequence[torch.dtype]
    """Of the inputs, and then of the outputs."""
    autocast: torch.dtype | None


class Order(Data):
    """One build. It is plain data, since a process of its own may carry it out."""

    recipe: Recipe
    source: Path
    """What the backend `needs`, levelled as the recipe says. For the module, nothing of use."""
    engine: Path
    """The file to write. Others may go beside it."""
    converted: Path
    """For the graph half-way. A second build of the same recipe finds it there."""
    ranges: dict[str, tuple[float, float]] | None
    batches: Path | None
    """A folder of safetensors files, for a program or if the recipe `reads_batches`."""
    device: str
    threads: int
    profiles: tuple[dict[str, Any], ...] = ()
    one_scale: bool = False
    """The recipe `shares_scales`, and may."""
    options: BuildOptions | None = None
    """Set for a user's own program to load. Else it is for a worker, and reports saturation."""
    memory: int = 0
    timings: Path | None = None
    """A file that is kept from one build to the next."""
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """The tensors' names, which only a graph holds itself."""
    mask: int | None = None
    """The input that marks padding, if calls have enough of it to be worth skipping."""
    padding_unused: bool = False


class Backend(ABC):
    """Importing one must be cheap, and must work where its library is not installed."""

    name: str
    engine_file: str
    endings: tuple[str, ...]
    """Of the outputs for which `build_engine` chooses it."""
    recipes: tuple[Recipe, ...]
    """All that it can make. The one most likely to win, or quickest to pass, comes first."""
    needs: Literal["graph", "program", "module"] = "graph"
    needs_profiles = False
    replays = False
    """Whether a fixed shape costs it no build, but only a CUDA graph."""
    symmetric = False
    """Whether its quantized activations have no zero point."""

    @property
    def precisions(self) -> list[str]:
        own = {recipe.precision for recipe in self.recipes}
        return [precision for precision in PRECISIONS if precision in own]

    @abstractmethod
    def release(self) -> str:
        """Its name, and all that must be the same to load its engines. Raises Untunable."""

    def unavailable(self) -> Refusal | None:
        """Why it cannot be used here, and what to install."""
        try:
            self.release()
        except Untunable as error:
            return error.refusal
        return None

    @abstractmethod
    def candidates(self, source: Source, wanted: Collection[str]) -> list[Recipe]:
        """The recipes that suit the model. `wanted` are the precisions that the user has named."""

    def variants(self, recipe: Recipe, source: Source | None = None) -> list[Recipe]:
        """Versions of a candidate that differ only in speed: all, or those that suit `source`."""
        return []

    @abstractmethod
    def build(self, order: Order) -> None:
        """Write the engine's files. Raises ServeTuneError, or may crash."""

    def load(self, engine: Path, device: str, threads: int) -> Any:
        """The bare engine, with no guards: a `CpuEngine` or a `CudaEngine`."""
        raise ServeTuneError(f"An engine of {self.name} runs only beside its module, in a worker.")

    def load_beside(self, engine: Path, device: str, callee: Callee) -> Any:
        """In place of `load`, if it `needs` the module."""
        raise NotImplementedError

    def packs(self, engine: Path) -> bool:
        """Whether it skips padding. Then it is right only where that trails."""
        return False

    def builds_apart(self) -> bool:
        """Whether a build has its own process and leaves the device to those beside it."""
        return self.needs != "module"

    def sensitive_layers(self, order: Order, seconds: float) -> list[str]:
        """Of a program: what `keep_float` may name, the most harmed first."""
        return []

    def check(self, options: BuildOptions) -> None:
        """Raise unless it can follow the options."""
        if given := [name for name, value in vars(options).items() if value not in (None, ())]:
            raise ServeTuneError(
                f"The option {given[0]} is TensorRT's, but the backend is {self.name}. "
                "Leave it out, or choose the tensorrt backend."
            )

    def refuses_ranges(self) -> Refusal | None:
        """Why its profiles must be fixed shapes, if they must."""
        return None

    def shared_bytes(self, engine: Path) -> int:
        """The part of an engine's files that does not grow with the number of its profiles."""
        return 0
