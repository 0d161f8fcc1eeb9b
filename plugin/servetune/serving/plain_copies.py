"""Keeping an interceptor out of the copies of its module, which it would answer for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import fx, nn

# Each of these methods gives away a copy of the module's attributes, in the place named here.
_COPIERS: tuple[tuple[type, str, Callable[[Any], dict[str, Any]]], ...] = (
    (nn.Module, "__getstate__", lambda state: state),
    (nn.RNNBase, "__getstate__", lambda state: state),
    (nn.Module, "_replicate_for_data_parallel", vars),
    (fx.GraphModule, "__reduce__", lambda reduced: reduced[1][0]),
)


@functools.cache
def keep_out(interceptor: type) -> None:
    """From now on, a copy gets the `patched` forward that an interceptor found, or none."""

    def cleaning(method: Any, fields_of: Any) -> Any:
        @functools.wraps(method)
        def wrapper(module: nn.Module) -> Any:
            result = method(module)
            if type(found := vars(module).get("forward")) is interceptor:
                fields = fields_of(result)
                fields["forward"] = vars(found)["patched"]
                if fields["forward"] is None:
                    del fields["forward"]
            return result

        return wrapper

    for home, name, fields_of in _COPIERS:
        setattr(home, name, cleaning(getattr(home, name), fields_of))
