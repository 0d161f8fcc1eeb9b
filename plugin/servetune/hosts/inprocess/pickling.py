"""Objects for the builder. They travel through a pipe, and are never written to a disk."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib
import io
import pickle
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from servetune.errors import Untunable, one_line
from servetune.hosts.inprocess.own_code import globals_of
from servetune.hosts.inprocess.scripts import is_own, is_own_module
from servetune.model import structure
from servetune.model.notices import is_dense
from servetune.versions import zip_equal

_LOCKS: dict[type, Any] = {type(new()): new for new in (threading.Lock, threading.RLock)}
_CACHED = type(functools.cache(abs))


class Pickled:
    """Making one pickles all but the weights, as they are now. Those are read when it is sent.

    Classes and functions of the `scripts` go by value, so that no builder imports those.
    """

    def __init__(
        self,
        value: object,
        scripts: Sequence[ModuleType] = (),
        needed: Collection[int] | None = None,
    ) -> None:
        self._scripts, self._needed = scripts, needed
        self._skeleton, self._weights = self._pickled(value)

    def _pickled(self, value: object) -> tuple[bytes, list[Any]]:
        pickler = _Pickler(file := io.BytesIO(), self._needed)
        with _by_value(self._scripts):
            pickler.dump(value)
        return file.getvalue(), pickler.weights

    def send(self, pipe: IO[bytes]) -> None:
        """The containers are the classes that calls have been made with."""
        containers, weights = self._pickled([*structure.CONTAINERS.values()])
        pickle.dump((self._skeleton, containers), pipe)
        for weight in (*self._weights, *weights):
            pickle.dump(_bytes_of(weight), pipe, protocol=5)  # which makes no copy of them


def unpickled(remedy: str) -> Any:
    """The value that was sent to this process's standard input."""
    try:
        value, containers = map(pickle.loads, _next())
    except Exception as error:
        what = f"The builder's copy cannot be unpacked ({one_line(error)})."
        raise Untunable(what, remedy) from error
    for container in containers:
        structure.name_of(container)
    return value


class _Pickler(cloudpickle.Pickler):
    """It leaves out the globals that cannot be pickled and are not `needed`. With None, all are."""

    def __init__(self, file: IO[bytes], needed: Collection[int] | None = None) -> None:
        super().__init__(file)
        self._needed = needed
        self._left_out: dict[int, str] = {}
        self.weights: list[Any] = []
        """In the order in which unpickling will ask for them."""

    def reducer_override(self, value: Any) -> Any:
        if name := self._left_out.get(id(value)):
            return _LeftOut, (name,)
        if type(value) is FunctionType and is_own(value.__code__) and self._needed is not None:
            for name in globals_of(value):
                if id(read := value.__globals__[name]) not in self._needed and _is_live(read):
                    self._left_out[id(read)] = name
        if new := _LOCKS.get(type(value)):
            return new, ()
        if type(value) is _CACHED and is_own_module(sys.modules.get(value.__module__)):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if is_dense(value):
            self.weights.append(value)
            strides = torch.empty_like(value, device="meta").stride()
            form = value.shape, strides, value.dtype, value.device
            return _tensor, (type(value), value.requires_grad, *form), *_attributes(value)
        if issubclass(type(value), torch.jit.ScriptModule):
            self.weights.append(value)
            return _script, ()
        if issubclass(type(value), nn.Module) and is_parametrized(value):  # torch would refuse it
            return vars(copyreg)["__newobj__"], (type(value),), *_attributes(value)
        if type(value) is FunctionType and (home := _library_of(value)):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            state = cells, value.__defaults__, value.__kwdefaults__, vars(value)
            return _closure, (value.__code__, home), state, None, None, _fill_closure
        return super().reducer_override(value)


def _is_live(value: object) -> bool:
    """Such as a connection or a server."""
    try:
        if not issubclass(type(value), (type, FunctionType, ModuleType, nn.Module)):
            _Pickler(io.BytesIO()).dump(value)
    except Exception:  # noqa: BLE001 - an object may refuse in any way
        return True
    return False


class _LeftOut:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        what = f"The global {self._name} cannot be copied for the builder."
        raise Untunable(what, "Make the module without it.")


def _library_of(function: FunctionType) -> str | None:
    """Of a library's inner function, such as a hook, which must share the library's globals."""
    name = function.__globals__.get("__name__", "")
    by_value = name in {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    if by_value or "<" not in function.__qualname__ or is_own(function.__code__):
        return None
    return (
        name if getattr(sys.modules.get(name), "__dict__", None) is function.__globals__ else None
    )


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _closure(code: CodeType, home: str) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(home)), closure=cells)


def _fill_closure(function: FunctionType, state: Any) -> None:
    values, function.__defaults__, function.__kwdefaults__, function.__dict__ = state
    for cell, value in zip_equal(function.__closure__ or (), values):
        cell.cell_contents = value


@contextlib.contextmanager
def _by_value(modules: Sequence[ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            known = cloudpickle.list_registry_pickle_by_value()
            if module.__name__ in sys.modules.keys() - known:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _attributes(value: object) -> tuple[object, ...]:
    """The last four items of a reduction."""
    return dict(vars(value)), None, None, _set_attributes


def _set_attributes(value: object, attributes: dict[str, object]) -> None:
    vars(value).update(attributes)


def _bytes_of(weight: Any) -> Any:
    if isinstance(weight, Tensor):
        flat = weight.detach().resolve_conj().resolve_neg().contiguous().cpu()
        return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    torch.jit.save(weight, file := io.BytesIO())
    return file.getvalue()


def _next() -> Any:
    return pickle.load(sys.stdin.buffer)


def _tensor(
    kind: type, requires_grad: bool, shape: torch.Size, strides: Any, dtype: Any, device: Any
) -> Tensor:
    tensor, data = torch.empty_strided(shape, strides, dtype=dtype, device=device), _next()
    if tensor.numel():
        tensor.copy_(torch.from_numpy(data).view(dtype).view(shape))
    return nn.Parameter(tensor, requires_grad) if kind is nn.Parameter else tensor


def _script() -> nn.Module:
    module: nn.Module = torch.jit.load(io.BytesIO(_next()))
    return module


def register_classes(module: nn.Module) -> None:
    """A model of transformers gives no hidden states until its class has made one."""
    models = {type(m): m for m in module.modules() if getattr(m, "_can_record_outputs", None)}
    for kind, model in models.items():
        with contextlib.suppress(Exception), torch.device("meta"):  # the samples will tell
            kind(deepcopy(model.config))
