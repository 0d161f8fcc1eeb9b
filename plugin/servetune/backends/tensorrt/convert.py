"""Write a precision into an ONNX graph, for a strongly typed TensorRT network."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Collection
from pathlib import Path

from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Ranges
from servetune.backends.onnx.weights import check_node_names
from servetune.backends.tensorrt import modelopt
from servetune.backends.tensorrt.half import to_half
from servetune.backends.tensorrt.library import is_rtx
from servetune.errors import ServeTuneError, one_line

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "fp8")


def convert(
    source: Path,
    target: Path,
    precision: str,
    *,
    ranges: Ranges | None = None,
    keep_float: Collection[str] = (),
) -> None:
    """Write `source` to `target` in `precision`. Inputs and outputs keep their dtypes.

    INT8 and FP8 take their scales from `ranges`, and run the other nodes, those in `keep_float`
    among them, in FP16. For FP16 and BF16, `keep_float` means FP32. Nodes that `ranges` shows
    to overflow FP16 stay in FP32. So does all around INT8 in TensorRT-RTX, whose kernels would
    hold the unscaled sums in FP16 and give infinity.
    """
    if precision not in PRECISIONS:
        raise ServeTuneError(
            f"The precision is {precision} but TensorRT runs {', '.join(PRECISIONS)}. Choose one."
        )
    model = graph.load_model(source)
    check_node_names(model, keep_float)
    if precision != "fp32":
        if modelopt.is_installed() or precision not in modelopt.WITHOUT_MODELOPT:
            _load_modelopt()

        if precision in ("fp16", "bf16"):
            model = to_half(model, precision, ranges or {}, keep_float)
        elif ranges is None:
            raise ServeTuneError(
                f"TensorRT needs calibrated ranges for {precision}, but none were given. "
                "Give a calibration set or a calibration cache."
            )
        else:
            from servetune.backends.tensorrt.qdq import insert_qdq, retype_as_fp8

            insert_qdq(model, precision, ranges, keep_float)
            if precision == "fp8" or not is_rtx():
                model = to_half(model, "fp16", ranges, ())
            if precision == "fp8":
                retype_as_fp8(model)
    graph.save_model(model, target)


def _load_modelopt() -> None:
    try:
        importlib.import_module("modelopt.onnx.autocast")
    except ImportError as error:
        raise ServeTuneError(
            f"ModelOpt cannot be loaded ({one_line(error)}), and bf16, int8 and fp8 need it. "
            + modelopt.remedy()
        ) from None
    # It reports each step on standard output.
    importlib.import_module("modelopt.onnx.logging_config").configure_logging(logging.ERROR)
