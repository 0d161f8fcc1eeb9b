"""Whether ONNX Runtime runs a graph, and its quantizer imports."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator

from packaging.version import Version

from servetune.backends.finding import REINSTALL, Finding

SUBJECT, REMEDY = "ONNX Runtime", f"{REINSTALL}: onnxruntime onnx."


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
    elif Version(onnxruntime.__version__).release < (1, 32):
        found += " can stall requests while an engine loads"
        yield Finding(SUBJECT, "warning", found, "Run: pip install 'onnxruntime>=1.32'")
    else:
        yield Finding(SUBJECT, "ok", found)
