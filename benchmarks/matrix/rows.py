"""The rows: each an archive made as its user would make it."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download

from benchmarks.matrix import detectors, transports
from benchmarks.matrix.architectures import (
    ARCHITECTURES,
    GPT2,
    LLAMA,
    PICTURES,
    T5,
    WHISPER,
    Architecture,
)
from benchmarks.matrix.handlers.network import Network
from benchmarks.matrix.material import Material
from benchmarks.matrix.row import Row
from servetune.hosts.torchserve.archives import make_archive

_HANDLERS = Path(__file__).parent / "handlers"
_NETWORK = _HANDLERS / "network.py"
_EXAMPLE = "examples/Huggingface_Transformers/Transformer_handler_generalized.py"
_BATCHING = {"batchSize": 4, "maxBatchDelay": 5}
_SMALL_REQUESTS = 400


def _vectors(material: Material) -> list[Any]:
    return material.vectors(_SMALL_REQUESTS)


def _missing(*modules: str) -> Callable[[Material], str | None]:
    return lambda _: next((name for name in modules if not importlib.util.find_spec(name)), None)


def _network() -> Network:
    torch.manual_seed(0)
    return Network().eval()


def _stock(
    name: str,
    ending: str,
    scripted: bool = False,
    config: Any = None,
    requirements: str = "",
    **more: Any,
) -> Row:
    """TorchServe's `base_handler`, which takes its tensors from an envelope."""

    def archive(folder: Path, _: Material) -> Path:
        files = {"serialized_file": folder / "weights.pt"}
        if scripted:
            torch.jit.script(_network()).save(files["serialized_file"])
        else:
            torch.save(_network().state_dict(), files["serialized_file"])
            files["model_file"] = _NETWORK
        if requirements:
            files["requirements_file"] = folder / "requirements.txt"
            files["requirements_file"].write_text(requirements)
        make_archive(target := folder / f"plain{ending}", "m", "base_handler", [], config, **files)
        return target

    properties = {"service_envelope": "body"} | more.pop("properties", {})
    return Row(name, archive, _vectors, properties=properties, **more)


def _handled(folder: Path, handler: str, files: list[Path], config: Any) -> Path:
    make_archive(folder / "plain.mar", "m", _HANDLERS / f"{handler}.py", files, config)
    return folder / "plain.mar"


def _style(name: str, style: str, config: Any = None, **more: Any) -> Row:
    def archive(folder: Path, _: Material) -> Path:
        files, example = [_NETWORK], (torch.zeros(1, 16),)
        if style == "Compiled":
            from torch._inductor import aoti_compile_and_package

            files.append(folder / "model.pt2")
            program = torch.export.export(_network(), example)
            aoti_compile_and_package(program, package_path=str(files[-1]))
        return _handled(folder, "styles", files, {"handler": {"style": style}} | (config or {}))

    return Row(name, archive, _vectors, **more)


def _model(name: str, kind: Architecture, lazy: bool = False, **more: Any) -> Row:
    def archive(folder: Path, material: Material) -> Path:
        config = {"handler": {"task": kind.task, "lazy": lazy}, "startupTimeout": 300}
        return _handled(folder, "tasks", [kind.save(folder / "saved", material.small)], config)

    def traffic(material: Material) -> list[Any]:
        return kind.traffic(material, _SMALL_REQUESTS if material.small else kind.requests)

    return Row(name, archive, traffic, settings=kind.settings, **more)


def _vision(name: str, handler: str, requests: int, scripted: str | None = None) -> Row:
    """A stock handler, on torchvision's model of the name `scripted`, with seeded weights."""

    def archive(folder: Path, _: Material) -> Path:
        from torchvision import models

        from benchmarks.matrix.handlers.segmenter import Segmenter

        torch.manual_seed(0)
        bare = {"weights_backbone": None} if handler == "image_segmenter" else {}
        module = models.get_model(scripted, **bare) if scripted else Segmenter()
        with torch.no_grad():  # without running statistics, seeded weights give no signal
            for _ in range(30):
                module(torch.randn(2, 3, 1, 1) + torch.randn(2, 3, 64, 64))
        files = {"serialized_file": folder / "weights.pt"}
        if not scripted:
            torch.save(module.state_dict(), files["serialized_file"])
            files["model_file"] = _HANDLERS / "segmenter.py"
        else:
            torch.jit.script(module.eval()).save(files["serialized_file"])
        make_archive(folder / "plain.mar", "m", handler, [], **files)
        return folder / "plain.mar"

    def traffic(material: Material) -> list[Any]:
        return material.pictures(requests, 224)

    return Row(name, archive, traffic, lacks=_missing("torchvision", "captum"))


def _onnx(folder: Path, _: Material) -> Path:
    """MiniLM as its users publish it, in opset 11."""
    names = "onnx/model.onnx", "tokenizer.json"
    files = [Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in names]
    return _handled(folder, "session", files, None)


def _example(folder: Path, material: Material) -> Path:
    saved = ARCHITECTURES["distilbert"].save(folder / "saved", material.small)
    (saved / "index_to_name.json").write_text(json.dumps({"0": "negative", "1": "positive"}))
    options = {"model_name": "distilbert", "mode": "sequence_classification"}
    options |= {"save_mode": "pretrained", "max_length": 64 if material.small else 150}
    options |= dict.fromkeys(("captum_explanation", "BetterTransformer", "model_parallel"), False)
    config = {"handler": options | {"do_lower_case": True}}
    weights = (saved / "model.safetensors").rename(folder / "model.safetensors")
    handler = material.torchserve / _EXAMPLE
    make_archive(folder / "plain.mar", "m", handler, [saved], config, serialized_file=weights)
    return folder / "plain.mar"


def _example_lacks(material: Material) -> str | None:
    import transformers

    if not transformers.__version__.startswith("4.46."):
        return "transformers 4.46: later releases break that handler"
    return _missing("captum")(material) if material.torchserve else "--torchserve CHECKOUT"


_INVALID = [{"ids": [2, 10**6], "shape": [1, 2]}, {"ids": [2, -5], "shape": [1, 2]}]
_INVALID += [{"ids": [], "shape": [0, 4]}]
_EXTRAS: dict[str, dict[str, Any]] = {
    "distilbert": {"rejected": _INVALID},
    "minilm": {"lacks": _missing("sentence_transformers")},
    "detr": {"lacks": lambda material: None if material.small else _missing("timm")(material)},
}
_UNHARMED = {
    "aot-compiled": "Compiled",
    "branch-on-numbers": "BranchesOnNumbers",
    "state": "KeepsState",
    "dropout": "DropoutLeftOn",
    "weights-changed": "ChangesWeights",
    "module-replaced": "ReplacesModule",
    "input-changed": "ChangesInput",
    "hooks": "Hooks",
    "autocast": "Autocast",
    "gradients": "Gradients",
    "no-tensor-argument": "TakesText",
    "keeps-an-output": "KeepsAnOutput",
    "threads": "Threads",
    "streams": "Streams",
}
_ENVELOPE = {"service_envelope": "kservev2"}

ROWS = [
    *(_model(name, kind, **_EXTRAS.get(name, {})) for name, kind in ARCHITECTURES.items()),
    _model(
        "pipeline", dataclasses.replace(ARCHITECTURES["distilbert"], task="pipeline", requests=300)
    ),
    _model("lazy-minilm", ARCHITECTURES["minilm"], lazy=True, **_EXTRAS["minilm"]),
    Row("huggingface-example", _example, lambda m: m.sentences(300), lacks=_example_lacks),
    _vision("image_classifier", "image_classifier", 150, "resnet18"),
    _vision("image_segmenter", "image_segmenter", 100),
    _vision("deeplab", "image_segmenter", 100, "deeplabv3_resnet50"),
    *(
        Row(
            name.replace("_", "-"),
            functools.partial(detectors.archive, name),
            lambda material: material.pictures(PICTURES, 224),
            ordered=False,
            lacks=_missing("torchvision", "captum"),
        )
        for name in detectors.DETECTORS
    ),
    _style("branch-on-values", "BranchesOnValues"),
    _style("numpy", "TakesArray"),
    Row("onnx", _onnx, lambda material: material.sentences(900)),
    _style("recommender", "Recommender"),
    _style("packed-lstm", "Recurrent"),
    _style("clip", "TextTower"),
    _stock("eager-mar", ".mar"),
    _stock("torchscript-tgz-batching", ".tar.gz", scripted=True, config=_BATCHING, clients=4),
    _stock(
        "folder-requirements",
        "",
        requirements="pyyaml\n",
        properties={"install_py_dep_per_model": "true"},
    ),
    _stock("pt2-compile", ".mar", config={"pt2": {"compile": {"enable": True}}}),
    Row("function", lambda folder, _: _handled(folder, "function", [_NETWORK], None), _vectors),
    _style("two-modules", "TwoModules", tuned=2),
    _style("one-of-two-modules", "TwoModules", settings={"modules": "served.second"}),
    _style("several-calls", "SeveralCalls", tuned=2),
    _style("grpc", "FromText", transport=transports.grpc, lacks=_missing("grpc")),
    _style(
        "grpc-batching",
        "FromText",
        _BATCHING,
        transport=transports.grpc,
        clients=4,
        lacks=_missing("grpc"),
    ),
    _style("kserve", "Plain", transport=transports.kserve, properties=_ENVELOPE),
    _style(
        "kserve-batching", "Plain", _BATCHING, transport=transports.kserve, properties=_ENVELOPE
    ),
    _model("generation", GPT2),
    _model("llama", LLAMA),
    _model("translation", T5),
    _model("transcription", WHISPER),
    *(_style(name, style, tuned=0) for name, style in _UNHARMED.items()),
]
