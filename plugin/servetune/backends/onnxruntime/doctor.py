"""Whether ONNX Runtime runs a graph, and its quantizer imports."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Iterator

from servetune import versions
from servetune.backends.finding import REINSTALL, Finding

SUBJECT, REMEDY = "ONNX Runtime", f"{REINSTALL}: onnxruntime onnx."


def no_blocks() -> str | None:
    """Why the candidate `int8-blocks` cannot be had, if it cannot."""
    import onnxruntime

    if versions.release(onnxruntime) >= versions.BLOCKS_ONNXRUNTIME:
        return None
    least = versions.dotted(versions.BLOCKS_ONNXRUNTIME)
    return f"it needs onnxruntime {least}, and would be more exact than int8-smoothed"


def check() -> Iterator[Finding]:
    import numpy as np
    import onnx.parser
    import onnxruntime

    importlib.import_module("onnxruntime.quantization")
    graph = '<ir_version: 9, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
    session = onnxruntime.InferenceSession(
        onnx.parser.parse_model(graph).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    session.run(None, {"x": np.ones(1, np.float32)})

    found = f"onnxruntime {onnxruntime.__version__}"
    owners = sorted(
        {
            found.metadata["Name"]
            for found in importlib.metadata.distributions()
            if "\nonnxruntime/__init__.py," in "\n" + (found.read_text("RECORD") or "")
        }
    )
    if len(owners) > 1:
        remedy = f"Run: pip uninstall {' '.join(owners)}; then install one of them."
        yield Finding(SUBJECT, "warning", f"{' and '.join(owners)} share one folder", remedy)
    elif versions.release(onnxruntime) < (1, 32):
        found += " can stall requests while an engine loads"
        if reason := no_blocks():
            found += f", and has no int8-blocks: {reason}"
        where = "Run" if sys.version_info >= (3, 11) else "On Python 3.11 or later, run"
        yield Finding(SUBJECT, "warning", found, f"{where}: pip install 'onnxruntime>=1.32'")
    else:
        yield Finding(SUBJECT, "ok", found)
