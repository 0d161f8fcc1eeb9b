"""A session as a worker has it. Nothing here imports torch, which takes seconds."""

from __future__ import annotations

from pathlib import Path

import onnxruntime


def open_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors are raised too, and may quote an input
    # A memory pattern is kept for every distinct shape, for ever.
    options.enable_mem_pattern = False
    # Between calls the cores belong to the handler and to the other workers.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
