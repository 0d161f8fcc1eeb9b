"""Choosing between torch's two exporters, by how much of the traffic each one's graph takes."""

from __future__ import annotations

import logging
from pathlib import Path

from torch import nn

from servetune import versions
from servetune.errors import Untunable
from servetune.model.sessions import SessionModule
from servetune.store.manifests import ENOUGH_COVERAGE
from servetune.store.records import Export
from servetune.store.target import TargetStore
from servetune.tuning.original.export import is_scripted
from servetune.tuning.original.recording import Recording
from servetune.tuning.original.tracing.assumptions import ON_VALUES
from servetune.tuning.shapes.proved import GRAPH_FILE, ProvedShapes

log = logging.getLogger("servetune")


def best_graph(
    samples: Recording,
    work: Path,
    threads: int,
    store: TargetStore | None = None,
    earlier: Export | None = None,
) -> ProvedShapes:
    """The usual export, or a trace if that fails or takes too few calls. Raises Untunable."""
    module = samples.original.module
    can_trace = not (versions.traces() or is_scripted(module) or isinstance(module, SessionModule))

    def traced() -> ProvedShapes:
        log.info("Exporting by tracing instead.")
        return ProvedShapes(samples, work / "traced" / GRAPH_FILE, threads, store, trace=True)

    try:
        first = ProvedShapes(samples, work / "graph" / GRAPH_FILE, threads, store, earlier)
    except Untunable as error:
        # Packing reads the lengths. Any other reading of a value would stop a trace too.
        recurs = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
        hopeless = error.refusal.what == ON_VALUES and not recurs
        if not can_trace or error.refusal.kind != "export" or hopeless:
            raise
        try:
            return traced()
        except Untunable as second:
            log.info("A trace fails too: %s", second)
            raise (second if recurs else error) from None
    # On a GPU a trace might lose the engine that the first export gives.
    if can_trace and first.share < ENOUGH_COVERAGE and samples.original.device.type == "cpu":
        try:
            return max(first, traced(), key=lambda proved: round(proved.share, 2))
        except Untunable as error:
            log.info("A trace fails: %s", error)
    return first
