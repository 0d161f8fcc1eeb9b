"""Keeping onnxscript's optimizer from changing what a graph computes."""

from __future__ import annotations

from contextlib import AbstractContextManager
from unittest.mock import patch

from onnxscript.rewriter import pattern

NEGLIGIBLE = 1e-8
"""What its patterns would take for zero."""


def exact_patterns() -> AbstractContextManager[object]:
    """Without this `log(x + 1e-9)` becomes `log(x)`, which only a rare input shows."""
    exact = property(lambda _: 0.0, lambda *_: None)
    return patch.object(pattern.Constant, "_abs_tol", exact, create=True)
