"""A model in OpenVINO's own format, compiled for this CPU."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from servetune.backends.openvino.library import core
from servetune.backends.runner import Declined
from servetune.traffic.drift import OUTSIDE_RANGE

NAMES = "servetune_names"
"""The model's note of its ONNX inputs and outputs. OpenVINO gives a tensor several names."""
_LARGEST = 2**29  # with room for sums: OpenVINO would wrap past 32 bits in silence


class CompiledModel:
    """See `CpuEngine`."""

    def __init__(self, file: Path, threads: int) -> None:
        model = core().read_model(file)
        self.input_names, self.output_names = json.loads(model.get_rt_info(NAMES).astype(str))
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # every worker would take the same cores
        }
        self._compiled = core().compile_model(model, "CPU", settings)
        self._idle: deque[Any] = deque()
        """A request holds the buffers of one call at a time."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for array in inputs:
            if (
                array.dtype == np.int64
                and array.size
                and (array.min() < -_LARGEST or array.max() > _LARGEST)
            ):
                raise Declined(OUTSIDE_RANGE)
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        outputs = list(request.infer(list(inputs)).to_tuple())
        self._idle.append(request)
        return outputs
