"""A real worker and builder for one workload, with no server around them."""

from __future__ import annotations

import io
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import peers
from benchmarks.peers import Inputs
from benchmarks.workloads import PADDED_LENGTH, Workload, is_settled
from servetune.control import operations
from servetune.control.status import model_status
from servetune.hosts.torchserve.archives import make_archive, wrap_archive
from servetune.hosts.torchserve.handler import TunedHandler
from servetune.hosts.torchserve.user_handler import fresh_context

NAME = "m"


def module_calls(workload: Workload, device: torch.device) -> list[Inputs]:
    batches = [body if isinstance(body, list) else [body] for body in workload.requests()]
    if workload.is_text:
        tokenizer = transformers.AutoTokenizer.from_pretrained(workload.source)
        fixed = {"padding": "max_length", "max_length": PADDED_LENGTH}
        padding = fixed if workload.traffic == "padded" else {"padding": "longest"}
        coded = (tokenizer(b, truncation=True, return_tensors="pt", **padding) for b in batches)
        return [{k: c[k].to(device) for k in ("attention_mask", "input_ids")} for c in coded]
    if workload.task == "speech":
        waves = (
            torch.frombuffer(bytearray(body), dtype=torch.int16).float() for (body,) in batches
        )
        return [{"input_values": ((w - w.mean()) / w.std())[None].to(device)} for w in waves]
    usual = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    mean, deviation = map(torch.tensor, ((0.5,) * 3,) * 2 if workload.model == "vit" else usual)

    def pixels(body: bytes) -> torch.Tensor:
        values = torch.from_numpy(np.array(Image.open(io.BytesIO(body)))) / 255
        return ((values - mean) / deviation).permute(2, 0, 1)

    return [{"pixel_values": torch.stack([*map(pixels, batch)]).to(device)} for batch in batches]


class Worker:
    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload, self.folder = workload, folder
        self.on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda:0" if self.on_gpu else "cpu")
        self.calls = module_calls(workload, self.device)

    def record(self) -> None:
        """Make one pass through the traffic, and only then let the builder start."""
        workload, folder = self.workload, self.folder
        os.environ["SERVETUNE_HOME"] = str(folder / "home")
        saved = [workload.save(folder / "saved")]
        make_archive(folder / "plain", "model", workload.handler, saved, workload.config())
        # It only observes while the peers are made: their captures would collide with its own.
        settings = {"min_samples": 4096, "mode": "observe"} | workload.settings
        wrap_archive(folder / "plain", folder / "tuned", settings)
        sys.path.insert(0, str(folder / "tuned"))
        handler = TunedHandler(fresh_context(NAME, folder / "tuned", 0 if self.on_gpu else None, 1))
        self.tuner = handler.tuner
        self.tuned = peers.eager(self.tuner.interceptors[0].module)
        self.references, started = [], time.monotonic()
        for call in self.calls:
            self.references.append([output.cpu() for output in self.tuned(call)])
            while any(state.room < 4 or state.room_bytes < 2**25 for state in self.tuner.states):
                time.sleep(0.05)
        self.call_seconds = (time.monotonic() - started) / len(self.calls)
        time.sleep(1)
        self.tuner.settings = self.tuner.settings.model_copy(update={"min_samples": 300})

    def until(self, condition: Callable[[dict[str, Any]], Any]) -> None:
        while not condition(status := model_status(NAME)):
            if status["state"] == "untuned" and not status["engines"]:
                raise SystemExit(status["why"])
            time.sleep(1)

    def adopt(self) -> None:
        """Wait for the builder to finish, and pin its best engine."""
        self.until(lambda status: status["engines"] and is_settled(status))
        operations.pin(NAME)
