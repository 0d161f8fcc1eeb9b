"""A session as a worker has it. Nothing here imports torch, which takes seconds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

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
    # For the 8-bit weights of an engine baked with VNNI. It takes slower kernels on any CPU.
    if saturates():
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])


@functools.cache
def saturates() -> bool:
    """Whether this CPU sums pairs of UINT8 x INT8 products in 16 bits, as x86 without VNNI does."""
    size = 64
    product = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["c"])],
        "probe",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, [size, size])],
        [helper.make_tensor_value_info("c", TensorProto.INT32, [size, size])],
        [numpy_helper.from_array(np.full((size, size), 127, np.int8), "b")],
    )
    model = helper.make_model(product, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    (sums,) = session.run(None, {"a": np.full((size, size), 255, np.uint8)})
    return bool((sums != size * 255 * 127).any())
