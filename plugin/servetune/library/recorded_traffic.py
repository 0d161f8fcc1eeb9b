"""A served model's recorded traffic, as files that offline tools take."""

from __future__ import annotations

import json
import os
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from servetune.backends.onnx.graph import Feed, copy_model
from servetune.errors import Conflict, ServeTuneError
from servetune.model.structure import to_numpy
from servetune.store.records import Export
from servetune.store.store import ModelStore
from servetune.store.target import TargetStore
from servetune.traffic.counts import expected_mix
from servetune.traffic.fitting import fit_boxes
from servetune.traffic.reservoir import select
from servetune.tuning.original.recording import read_calls, screened
from servetune.tuning.shapes.proved import GRAPH_FILE
from servetune.tuning.shapes.resize import tiled
from servetune.versions import zip_equal

_MOST_CALLS = 512  # what `servetune build` reads by default
_MOST_ROWS = 4096
_MOST_JOINED = 64
_PROFILES = 4
# For `--data-loader-script`. It reads the calibration folder beside it.
_FOR_POLYGRAPHY = (
    "from pathlib import Path\n\nimport numpy as np\n\n\n"
    "def load_data():\n"
    '    for path in sorted((Path(__file__).parent / "calibration").glob("*.npz")):\n'
    "        with np.load(path) as batch:\n"
    "            yield dict(batch)\n"
)


def write_samples(
    model: ModelStore, targets: Iterable[TargetStore], output: Path, signature: str | None
) -> str:
    """Fill `output`, whole or not at all. Returns what to tell the user."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ServeTuneError(f"{output} is there already, and is not empty. Name a new folder.")
    exports = {
        key: (target, attempt.export)
        for target in targets
        for key, attempt in target.ledger().attempts.items()
        if attempt.export
    }
    if not exports:
        raise Conflict(
            f"{model.name} has no ONNX graph yet: the builder exports it. "
            f"Run 'servetune rebuild {model.name} --wait' first."
        )
    signature = signature or max(exports, key=lambda key: len(model.traffic(key).entries()))
    if signature not in exports:
        raise ServeTuneError(f"There is no signature {signature!r}. Use {' or '.join(exports)}.")
    (target, export), traffic = exports[signature], model.traffic(signature)
    envelope = export.envelope

    chosen, _ = select(traffic.entries(), max_rows=_MOST_ROWS, max_bytes=2**40, oldest=0)
    calls = [
        call for call in read_calls(traffic, chosen[:_MOST_CALLS]) if envelope.admits(call.shapes)
    ]
    if not calls:
        raise Conflict(f"{model.name} has no recorded samples. Send it some traffic.")
    inputs = [call.inputs for call in screened(calls)[0]]
    feeds = [dict(zip_equal(envelope.layout.inputs, map(to_numpy, each))) for each in inputs]
    mix = expected_mix(traffic.counts().values()) or dict(Counter(call.shapes for call in calls))
    boxes = fit_boxes(envelope.layout.points(mix), envelope.boxes[-1], _PROFILES)
    profiles = [profile.to_dict() for profile in envelope.but(boxes=tuple(boxes)).profiles]

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".servetune-") as scratch:
        folder = Path(scratch, "samples")
        folder.mkdir(mode=0o700)
        copy_model(target.fetch(export.artifact) / GRAPH_FILE, folder / GRAPH_FILE)
        (folder / "profiles.json").write_text(json.dumps(profiles) + "\n")
        (folder / "calibration").mkdir()
        for index, feed in enumerate(feeds):
            _save(folder / "calibration" / f"{index:04}.npz", feed)
        _write_for_modelopt(folder, export, inputs)
        (folder / "data_loader.py").write_text(_FOR_POLYGRAPHY)
        os.replace(folder, output)
    return f"Wrote the graph, {len(profiles)} profiles and {len(feeds)} calls to {output}."


def _save(path: Path, feed: Feed) -> None:
    """As `numpy.savez` does, which cannot take an input that is called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in feed.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_for_modelopt(folder: Path, export: Export, inputs: Sequence[Sequence[Tensor]]) -> None:
    """Its command line takes steps of one shape only: the calls are cut or repeated to fit."""
    layout = export.envelope.layout
    shapes = layout.shapes(export.envelope.boxes[-1].opt)
    steps = [tiled(call, shapes) for call in inputs[:_MOST_JOINED]]
    columns = zip_equal(*([np.atleast_1d(to_numpy(t)) for t in step] for step in steps))
    _save(folder / "modelopt.npz", dict(zip_equal(layout.inputs, map(np.concatenate, columns))))
    named = zip_equal(layout.inputs, shapes)
    text = ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in named if shape)
    (folder / "modelopt-shapes.txt").write_text(text + "\n")
