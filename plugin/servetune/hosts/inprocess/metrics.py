"""Metrics, in `prometheus_client`'s default registry if that is installed."""

from __future__ import annotations

import functools
import importlib.util
import threading
from typing import Any

from servetune.serving.reporter import METRICS

_lock = threading.Lock()


def send(name: str, value: float, kind: str, labels: dict[str, str]) -> None:
    with _lock:
        metric = _metric(name, kind, tuple(labels))
    if metric is not None:
        series = metric.labels(**labels)
        (series.inc if kind == "COUNTER" else series.set)(value)


@functools.cache
def _metric(name: str, kind: str, labels: tuple[str, ...]) -> Any:
    if importlib.util.find_spec("prometheus_client") is None:
        return None
    from prometheus_client import Counter, Gauge

    if kind == "COUNTER":
        return Counter(f"ServeTune{name}", METRICS[name], labels)
    return Gauge(f"ServeTune{name}", METRICS[name], labels, multiprocess_mode="liveall")
