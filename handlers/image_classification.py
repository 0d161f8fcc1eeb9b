"""A TorchServe handler for a Hugging Face image classifier saved into the archive.

An image file gives its best labels, `[{"label": ..., "score": ...}, ...]`. It needs Pillow, and
no torchvision. One option, under `handler:` in the model config: `top_k` (5 by default).
"""

from __future__ import annotations

import io
import json
from collections import defaultdict
from typing import Any

import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

# In some releases the top-level name demands torchvision, though the class falls back to Pillow.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
# Scaling the short side of a thin strip up to the model's size would take gigabytes.
MAX_ASPECT_RATIO = 100


class ImageClassification:
    def initialize(self, context: Any) -> None:
        options = (context.model_yaml_config or {}).get("handler") or {}
        folder = context.system_properties["model_dir"]
        gpu_id = context.system_properties.get("gpu_id")
        on_gpu = gpu_id is not None and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{gpu_id}" if on_gpu else "cpu")
        model = AutoModelForImageClassification.from_pretrained(folder)
        self.model = model.to(self.device).eval()
        self.dtype = model.dtype
        self.labels = model.config.id2label
        self.top_k = min(int(options.get("top_k", 5)), len(self.labels))
        self.processor = AutoImageProcessor.from_pretrained(folder)

    def handle(self, requests: list[dict[str, Any]], context: Any) -> list[Any]:
        replies: list[Any] = [""] * len(requests)
        by_size: dict[torch.Size, dict[int, torch.Tensor]] = defaultdict(dict)
        for index, request in enumerate(requests):
            if context.get_request_header(index, "describe") == "True":
                continue
            context.set_response_content_type(index, "application/json")
            try:
                pixels = self.processor(read_image(request), return_tensors="pt")["pixel_values"]
            except ValueError as error:
                context.set_response_status(400, "Bad Request", index)
                replies[index] = {"code": 400, "message": str(error)}
            else:
                by_size[pixels.shape][index] = pixels
        for group in by_size.values():
            answers = self.classify(torch.cat(list(group.values())))
            if len(answers) != len(group):
                raise RuntimeError(f"the model gave {len(answers)} rows for {len(group)} images")
            for index, answer in zip(group, answers):
                replies[index] = json.dumps(answer)
        return replies

    def classify(self, pixels: torch.Tensor) -> list[list[dict[str, Any]]]:
        with torch.inference_mode():
            logits = self.model(pixel_values=pixels.to(self.device, self.dtype)).logits
            scores, picks = logits.cpu().float().softmax(-1).topk(self.top_k)
        return [
            [{"label": self.labels[pick], "score": score} for pick, score in zip(*row)]
            for row in zip(picks.tolist(), scores.tolist())
        ]


def read_image(request: dict[str, Any]) -> Image.Image:
    """The upright RGB image of one request. Raises ValueError with a message for the client."""
    value = request.get("data") or request.get("body")
    remedy = f"Send the bytes of one image file ({', '.join(FORMATS)})."
    if not isinstance(value, (bytes, bytearray)):
        raise ValueError(f"The request holds no image. {remedy}")
    try:
        with Image.open(io.BytesIO(value), formats=FORMATS) as opened:
            image = ImageOps.exif_transpose(opened).convert("RGB")
    except Exception as error:  # Pillow's decoders raise many types, and none may fail the batch.
        raise ValueError(f"The image is damaged, too large or of another type. {remedy}") from error
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"The image is {image.width}x{image.height}. "
            f"Crop it so that no side is over {MAX_ASPECT_RATIO} times the other."
        )
    return image
