"""The models and the traffic that every benchmark replays."""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import json
import platform
import random
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

from benchmarks.matrix.material import Material
from benchmarks.scratch import scratch_folder
from servetune.control.demo.texts import python_prose, read_texts
from servetune.model.identity import hardware_of

HANDLERS = Path(__file__).parents[1] / "handlers"
MODELS = {
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text_classification",
    ),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "text_embeddings"),
    "bert": ("google-bert/bert-base-uncased", "text_embeddings"),
    "bert-classifier": ("google-bert/bert-base-uncased", "text_classification"),  # a seeded head
    "resnet": ("microsoft/resnet-50", "image_classification"),
    "vit": ("google/vit-base-patch16-224", "image_classification"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "speech"),
}
TRAFFIC = ("single", "batches", "clusters", "padded", "passages", "lengths")
PADDED_LENGTH = 150
_PASSAGES = 32  # a call
_LONG_TEXT = 6  # sentences joined, in the second cluster
_SOUNDS, _LONGEST_SOUND = 500, 5.0
_CLASSES = {
    "speech": transformers.AutoModelForCTC,
    "text_classification": transformers.AutoModelForSequenceClassification,
    "text_embeddings": transformers.AutoModel,
    "image_classification": transformers.AutoModelForImageClassification,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--texts", type=Path, help="sentences, one a line, or a table with labels")
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    parser.add_argument("--audio", type=Path, help="a folder of 16-bit WAV files; else tones")
    parser.add_argument("--rows", type=int, help="how many texts or images to use; else all")
    parser.add_argument(
        "--models", type=Path, help="saved models, by short name, instead of the hub"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--json", type=Path, help="append each result to this file")
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave the logs there")


@contextlib.contextmanager
def work_folder(options: argparse.Namespace, name: str) -> Iterator[Path]:
    with scratch_folder() as scratch:
        folder = (options.keep or Path(scratch)).absolute() / name.replace("/", "-")
        folder.mkdir(parents=True)
        yield folder


@dataclass
class Workload:
    """MODEL/TRAFFIC, such as `distilbert/padded`."""

    name: str
    options: argparse.Namespace

    def __post_init__(self) -> None:
        self.model, _, self.traffic = self.name.partition("/")
        if self.model not in MODELS or self.traffic not in TRAFFIC:
            raise SystemExit(
                f"{self.name}: write one of {list(MODELS)}, a slash, one of {TRAFFIC}."
            )
        self.source, self.task = MODELS[self.model]
        if self.options.models:
            self.source = str(self.options.models / self.model.partition("-")[0])
        self.handler = HANDLERS / f"{self.task}.py"
        self.is_text = self.task.startswith("text")
        if (self.task == "speech") != (self.traffic == "lengths"):
            raise SystemExit(f"{self.name}: only wav2vec2 has the traffic lengths, and no other.")
        if self.task == "speech":
            self.handler = Path(__file__).parent / "matrix/handlers/tasks.py"
        elif not (self.is_text or self.options.images):
            raise SystemExit(f"{self.name} needs photographs. Give a folder with --images.")
        self.labels: list[str] | None = None
        pairs = (setting.partition("=") for setting in self.options.set)
        self.settings = {key: value for key, _, value in pairs}

    def config(self) -> dict[str, Any]:
        if self.task == "speech":
            return {"handler": {"task": self.task}}
        padded = {"max_length": PADDED_LENGTH, "padding": "max_length"}
        return {"handler": padded if self.traffic == "padded" else {}}

    def load(self) -> torch.nn.Module:
        torch.manual_seed(0)
        return _CLASSES[self.task].from_pretrained(self.source, dtype=torch.float32).eval()

    def save(self, folder: Path) -> Path:
        self.load().save_pretrained(folder)
        if self.is_text:
            transformers.AutoTokenizer.from_pretrained(self.source).save_pretrained(folder)
        else:
            name = "preprocessor_config.json"
            found = transformers.utils.cached_file(self.source, name)
            (folder / name).write_bytes(Path(found).read_bytes())
        return folder

    def requests(self) -> list[Any]:
        """One pass of the traffic: for each call, a text, a JPEG or a sound, or a list of them."""
        if self.task == "speech":
            return Material(audio=self.options.audio).sounds(_SOUNDS, _LONGEST_SOUND)
        items = (self._texts() if self.is_text else self._photographs())[: self.options.rows]
        if self.traffic == "passages":
            return [
                items[i : i + _PASSAGES] for i in range(0, len(items) + 1 - _PASSAGES, _PASSAGES)
            ]
        if self.traffic != "batches":
            return items
        draw, remaining = random.Random(0), iter(items)
        batches = (list(itertools.islice(remaining, draw.randint(1, 32))) for _ in items)
        return [batch for batch in batches if batch]

    def _texts(self) -> list[str]:
        found = read_texts(self.options.texts) if self.options.texts else python_prose()
        texts = list(found.texts)
        if self.traffic in ("single", "padded"):
            self.labels = found.labels
        if self.traffic == "clusters":
            return [
                " ".join(texts[i : i + _LONG_TEXT]) if i % 2 else t for i, t in enumerate(texts)
            ]
        return self._passages(texts) if self.traffic == "passages" else texts

    def _passages(self, texts: list[str]) -> list[str]:
        """Of 20 to 256 tokens, about 100 on average, each from another sentence on."""
        tokenizer, draw = transformers.AutoTokenizer.from_pretrained(self.source), random.Random(0)
        rows = tokenizer(texts, add_special_tokens=False)["input_ids"]
        passages = []
        for start in range(len(rows)):
            tokens = itertools.chain.from_iterable(itertools.cycle(rows[start:] + rows[:start]))
            length = round(20 + 236 * draw.random() ** 2) - 2
            passages.append(tokenizer.decode(list(itertools.islice(tokens, length))))
        return passages

    def _photographs(self) -> list[bytes]:
        """Each photograph five ways, by mirroring and cropping: the gate needs many rows."""
        files = sorted(p for p in self.options.images.iterdir() if p.suffix.lower() == ".jpg")
        bodies = []
        for variant, file in itertools.product(range(5), files):
            image = Image.open(file).convert("RGB")
            image = ImageOps.crop(image, variant // 2 * image.width // 16).resize((224, 224))
            buffer = io.BytesIO()
            (ImageOps.mirror(image) if variant % 2 else image).save(buffer, "JPEG", quality=95)
            bodies.append(buffer.getvalue())
        return bodies


def record(options: argparse.Namespace, result: dict[str, Any], device: torch.device) -> None:
    """Append a result, with what it was measured on, to the file of `--json`."""
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    for package in ("transformers", "onnxruntime", "openvino"):
        versions |= {d.metadata["Name"]: d.version for d in metadata.distributions(name=package)}
    result = result | {"hardware": hardware_of(device).description, "versions": versions}
    print(f"\n{result['hardware']}; {versions}\n", flush=True)
    if options.json:
        with options.json.open("a") as file:
            file.write(json.dumps(result) + "\n")


def is_settled(status: dict[str, Any]) -> bool:
    return status.get("state") in ("tuned", "untuned") and not status.get("builder")
