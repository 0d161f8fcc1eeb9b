"""What requests are made of: the user's files where given, else seeded stand-ins."""

from __future__ import annotations

import io
import itertools
import random
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from servetune.control.demo.texts import python_prose, read_texts

_RATE = 16000


@dataclass(frozen=True)
class Material:
    small: bool = False
    """Small models with seeded weights, instead of pretrained ones."""
    texts: Path | None = None
    images: Path | None = None
    audio: Path | None = None
    torchserve: Path | None = None
    """A checkout of TorchServe, for its example handler."""

    def sentences(self, count: int) -> list[str]:
        found = read_texts(self.texts) if self.texts else python_prose()
        return list(found.texts[:count])

    def pictures(self, count: int, side: int, varied: bool = False) -> list[bytes]:
        draw, noise = random.Random(0), np.random.default_rng(0)
        files = sorted(self.images.glob("*.jpg")) if self.images else []
        bodies = []
        for index in range(count):
            if files:
                image = Image.open(files[index % len(files)]).convert("RGB")
                turn = index // len(files)
                image = ImageOps.crop(image, turn // 2 * image.width // 16)
                image = ImageOps.mirror(image) if turn % 2 else image
            else:
                image = Image.fromarray(noise.integers(0, 256, (3, 3, 3), np.uint8))
            size = [draw.randint(side, side * 3 // 2) if varied else side for _ in range(2)]
            buffer = io.BytesIO()
            image.resize(size).save(buffer, "JPEG", quality=95)
            bodies.append(buffer.getvalue())
        return bodies

    def sounds(self, count: int, longest: float) -> list[bytes]:
        """16-bit samples at 16 kHz, from half of `longest` seconds to all of it."""
        noise = np.random.default_rng(0)
        files = itertools.cycle(sorted(self.audio.glob("*.wav")) if self.audio else [None])
        bodies = []
        for file in itertools.islice(files, count):
            times = np.arange(int(noise.uniform(0.5, 1) * longest * _RATE)) / _RATE
            if file:
                with wave.open(str(file)) as sound:
                    samples = np.frombuffer(sound.readframes(-1), np.int16)[:: sound.getnchannels()]
                    signal = np.interp(times * sound.getframerate(), range(len(samples)), samples)
            else:
                signal = 3000 * np.sin(np.outer(times, noise.uniform(500, 15000, 5))).sum(1)
            bodies.append(signal.astype(np.int16).tobytes())
        return bodies

    def vectors(self, count: int) -> list[list[float]]:
        return np.random.default_rng(0).normal(size=(count, 16)).round(4).tolist()
