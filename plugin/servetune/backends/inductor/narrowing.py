"""Where a model reads one position of its last layer, as classifiers do, computing only that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

_ATEN = torch.ops.aten
_ALONG_FEATURES = {_ATEN.linear.default, _ATEN.alias.default, _ATEN._to_copy.default}
_NORMS = {_ATEN.layer_norm.default, _ATEN.rms_norm.default}


def narrow(graph: fx.Graph) -> None:
    """The values that the nodes' metadata hold keep their old shapes."""
    for check in graph.find_nodes(op="call_function", target=_ATEN._assert_tensor_metadata.default):
        graph.erase_node(check)  # of a dtype. It would count as a reader
    for reader in graph.find_nodes(op="call_function", target=_ATEN.select.int):
        source: Any
        source, dim, index = reader.args
        if not (_has_positions(source) and dim in (1, -2) and isinstance(index, int)):
            continue
        region = {reader}
        for node in reversed(graph.nodes):
            if node.users and region.issuperset(node.users) and _is_by_position(node):
                region.add(node)
        if all(node.target is not _ATEN.linear.default for node in region):
            continue
        for node in region:
            for wide in filter(_has_positions, set(node.all_input_nodes) - region):
                with graph.inserting_before(node):
                    one = graph.call_function(
                        _ATEN.slice.Tensor, (wide, 1, index, index + 1 or None)
                    )
                node.replace_input_with(wide, one)
        reader.update_arg(2, 0)


def _rank(node: fx.Node) -> int:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, Tensor) else 0


def _has_positions(node: fx.Node) -> bool:
    """It has rows, positions and features, and is not the same at every position."""
    if _rank(node) != 3:
        return False
    length = node.meta["val"].shape[1]
    return not (isinstance(length, int) and length == 1)


def _is_by_position(node: Any) -> bool:
    if not _has_positions(node):
        return False
    if node.target in _NORMS:
        return len(node.args[1]) == 1
    if node.target is _ATEN.slice.Tensor:
        return node.args[1:2] not in ((1,), (-2,))
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return node.target in _ALONG_FEATURES or (
        pointwise and 2 not in map(_rank, node.all_input_nodes)
    )
