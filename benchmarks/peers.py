"""What an expert would do by hand. Each peer takes a dict of tensors and returns a list."""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime import quantization

from servetune import CalibrationSet, Profile
from servetune.backends.onnx.graph import copy_model
from servetune.backends.onnx.session import saturates
from servetune.backends.wrapping import open_runner
from servetune.model.structure import to_numpy
from servetune.versions import zip_equal

Inputs = dict[str, torch.Tensor]
Peer = Callable[[Inputs], Sequence[torch.Tensor]]


def eager(module: torch.nn.Module) -> Peer:
    return lambda inputs: list(module(**inputs).values())


def compiled(module: torch.nn.Module, on_gpu: bool, freezing: bool) -> Peer:
    """With `freezing`, the weights are constants of the compiled code."""
    own, options = copy.deepcopy(module), {"freezing": freezing, "triton.cudagraphs": on_gpu}
    if not on_gpu:
        return eager(torch.compile(own, options=options))
    half = torch.compile(own.half(), options=options)

    def run(inputs: Inputs) -> list[torch.Tensor]:
        cast = {k: v.half() if v.is_floating_point() else v for k, v in inputs.items()}
        return [output.float() for output in half(**cast).values()]

    return run


def _feed(inputs: Inputs) -> dict:
    return {name: to_numpy(tensor) for name, tensor in inputs.items()}


def onnx_runtime(path: Path) -> Peer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(str(path), options)
    return lambda inputs: [torch.from_numpy(a) for a in session.run(None, _feed(inputs))]


def hand_quantized(source: Path, calls: Sequence[Inputs], convolutional: bool, work: Path) -> Peer:
    """As ONNX Runtime's guide says: dynamic for transformers, static for convolutions."""
    private, target = work / "float.onnx", work / "int8.onnx"
    model = onnx.load(source)
    del model.graph.value_info[:]
    onnx.save(model, private)
    options = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    options["reduce_range"] = saturates()  # the guide's remedy on x86 without VNNI
    if convolutional:
        reader = CalibrationSet.from_feeds(map(_feed, calls))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(private, target, reader, activation_type=unsigned, **options)
    else:
        quantization.quantize_dynamic(private, target, op_types_to_quantize=["MatMul"], **options)
    return onnx_runtime(target)


def open_vino(source: Path, calls: Sequence[Inputs] = (), convolutional: bool = False) -> Peer:
    """With `calls`, in INT8 as NNCF's guide says."""
    import openvino

    model = openvino.Core().read_model(source)
    if calls:
        import nncf

        kind = None if convolutional else nncf.ModelType.TRANSFORMER
        model = nncf.quantize(model, nncf.Dataset(calls, _feed), model_type=kind)
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    options["ENABLE_CPU_PINNING"] = False
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda inputs: [torch.from_numpy(a) for a in request.infer(_feed(inputs)).to_tuple()]


def _build(source: Path, plan: Path, profile: Profile) -> None:
    from servetune.backends.tensorrt.build import BuildOptions, build_plan
    from servetune.backends.tensorrt.engine import LoadedEngine

    build_plan(source, plan, [profile], BuildOptions())
    loaded = LoadedEngine(plan)
    loaded.context(0, torch.cuda.current_stream(), specialize=True)
    loaded.save_kernels(plan.parent)


def tensorrt_peers(
    source: Path,
    seen: Sequence[Inputs],
    timed: Sequence[Inputs],
    exact: Sequence[Inputs],
    work: Path,
) -> tuple[Peer, list[Callable[[], None]]]:
    """The hand-built FP16 engine, and for each of `exact` a bare replay of a static engine.

    The hand-built engine has one profile over the shapes `seen`, with opt = max. It gets every
    advantage that costs an expert nothing: the same cleaned graph, kernels specialized for each
    timed shape, a CUDA graph for each, and no guards.
    """
    from servetune.backends.tensorrt.convert import convert

    half = work / "fp16.onnx"
    copy_model(source, work / "float.onnx")
    convert(work / "float.onnx", half, "fp16")
    ranges = {}
    for name in seen[0]:
        shapes = torch.tensor([call[name].shape for call in seen])
        ranges[name] = [shapes.amin(0).tolist(), *[shapes.amax(0).tolist()] * 2]
    profiles = [
        Profile(ranges),
        *(Profile({k: [v.shape] * 3 for k, v in c.items()}) for c in exact),
    ]
    plans = [work / f"peer{index}.plan" for index in range(len(profiles))]
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_build, [half] * len(plans), plans, profiles))

    def with_graphs(plan: Path, calls: Sequence[Inputs]):
        runner = open_runner("tensorrt", plan, memory=2**36)
        for call in calls:
            for _ in range(8):
                runner.run([call[name] for name in runner.input_names])
            runner.maintain()
        return runner

    wide = with_graphs(plans[0], timed)
    statics = [with_graphs(plan, [call]) for plan, call in zip_equal(plans[1:], exact)]
    replays = [bare_replay(runner) for runner in statics]
    return lambda inputs: wide.run([inputs[name] for name in wide.input_names]), replays


def bare_replay(runner) -> Callable[[], None]:
    """Nothing but the engine's kernels: no copies in or out, and no reset of the buffers."""
    (graph,) = runner.graphs.values()
    bare, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(bare, stream=stream, capture_error_mode="thread_local"):
        graph.binding.enqueue(stream)
    bare.owner = runner
    return bare.replay
