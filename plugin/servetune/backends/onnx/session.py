"""A session as a worker has it. Nothing here imports torch, which takes seconds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from servetune.versions import zip_equal


class Session:
    """See `CpuEngine`."""

    def __init__(self, model: Path, threads: int) -> None:
        session = self._session = open_session(model, threads)
        self.input_names: Sequence[str] = [value.name for value in session.get_inputs()]
        self.output_names: Sequence[str] = [value.name for value in session.get_outputs()]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed = dict(zip_equal(self.input_names, inputs))
        # ONNX Runtime's arrays may lie in its arena, or in an input that is passed through.
        return [array.copy() for array in self._session.run(self.output_names, feed)]


def open_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors are raised too, and may quote an input
    # A memory pattern is kept for every distinct shape, for ever.
    options.enable_mem_pattern = False
    # Between calls the cores belong to the handler and to the other workers.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, products of 8-bit weights overflow, as in an engine baked on a CPU that has it.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
