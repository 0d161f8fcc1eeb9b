"""torchvision's detectors behind the stock handler, with seeded weights."""

from __future__ import annotations

import importlib
import io
from pathlib import Path

import torch
from PIL import Image

from benchmarks.matrix.material import Material
from servetune.hosts.torchserve.archives import make_archive

DETECTORS = {"ssdlite": "SsdLite", "faster_rcnn": "FasterRcnn"}


def archive(name: str, folder: Path, material: Material) -> Path:
    from torchvision.transforms.functional import to_tensor

    source = importlib.import_module(f"benchmarks.matrix.handlers.{name}")
    torch.manual_seed(0)
    model = getattr(source, DETECTORS[name])().eval()
    images = [to_tensor(Image.open(io.BytesIO(body))) for body in material.pictures(16, 224)]
    with torch.no_grad():
        _settle_norms(model, images)
        _spread_scores(model, images)
    torch.save(model.state_dict(), weights := folder / "weights.pt")
    files = {"serialized_file": weights, "model_file": Path(source.__file__)}
    make_archive(folder / "plain.mar", "m", "object_detector", [], **files)
    return folder / "plain.mar"


def _settle_norms(model: torch.nn.Module, images: list[torch.Tensor]) -> None:
    """Without running statistics, seeded weights give no signal."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
    model(images)
    model.eval()


def _spread_scores(model: torch.nn.Module, images: list[torch.Tensor]) -> None:
    """So that, as after training, most places are background and a few things are found."""

    def spread(layer: torch.nn.Module, _: object, logits: torch.Tensor) -> None:
        layer.weight *= 2 / logits.std()
        layer.bias[::91] += 7

    if hasattr(model, "roi_heads"):
        heads = [model.roi_heads.box_predictor.cls_score]
    else:
        heads = [head[-1] for head in model.head.classification_head.module_list]
    hooks = [head.register_forward_hook(spread) for head in heads]
    model(images)
    for hook in hooks:
        hook.remove()
