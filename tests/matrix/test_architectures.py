"""Small seeded models of the matrix's architectures, each through its handler and a build."""

import io

import numpy as np
import pytest
from PIL import Image
from torch.utils._pytree import tree_leaves

from benchmarks.matrix.architectures import ARCHITECTURES
from benchmarks.matrix.handlers.tasks import Tasks
from benchmarks.matrix.material import Material
from servetune.backends.tensorrt.library import is_rtx


def resized(picture, index):
    buffer = io.BytesIO()
    Image.open(io.BytesIO(picture)).resize((49 + index, 40 + 4 * index)).save(buffer, "JPEG")
    return buffer.getvalue()


def repeated(sound, index):
    return np.resize(np.frombuffer(sound, np.int16), 947 + 80 * index).tobytes()


# These cannot be padded, and TensorRT-RTX is given only fixed shapes. Among the six sizes of each
# are some at which it is wrong in a profile that is a range: 7 x 7 positions, and 50 and 54 frames.
TO_ONE_SIZE = {"detr": resized, "wav2vec2": repeated}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_is_tuned_and_answers_as_before(rig, tmp_path, name, device):
    kind = ARCHITECTURES[name]
    if kind.task == "sentences":
        pytest.importorskip("sentence_transformers")
    folder = str(kind.save(tmp_path / "saved", small=True))
    resize = TO_ONE_SIZE.get(name) if device != "cpu" and is_rtx() else None
    worker = rig(
        lambda: Tasks().load(kind.task, folder, device),
        device=device,
        min_samples=80,
        max_profiles=1,
        engine_memory="1GB" if resize else "1KiB",
        **kind.settings,
    )
    # TF32 flips the near-ties of seeded weights, and then the gate wants its thousand rows.
    bodies = kind.traffic(Material(small=True), 130 if device == "cpu" else 1500)
    if resize:
        bodies = [resize(body, index % 6) for index, body in enumerate(bodies)]
    for index, body in enumerate(bodies[10:]):
        worker.holder.answer(body)
        if index % 100 == 99:
            worker.step()
    status = worker.build()
    assert status["state"] == "tuned", status["why"]

    if "modules" in kind.settings:  # what feeds a decoder gets the stricter rule
        assert status["engine"]["routes"][0]["outputs"] == {"last_hidden_state": "values"}

    plain = worker.make_holder()
    for body in bodies[:10]:
        found, expected = (tree_leaves(each.answer(body)) for each in (worker.holder, plain))
        np.testing.assert_allclose(found, expected, atol=0.02, rtol=0.02)
    assert worker.tuner.states[0].engine_calls >= 8


def test_whispers_encoder_and_steps_are_tuned_with_no_settings(rig, tmp_path):
    kind = ARCHITECTURES["whisper"]
    folder = str(kind.save(tmp_path / "saved", small=True))
    worker = rig(lambda: Tasks().load(kind.task, folder, "cpu"), min_samples=40)
    bodies = kind.traffic(Material(small=True), 70)
    for body in bodies[10:]:
        worker.holder.answer(body)
    routes = worker.build()["engine"]["routes"]
    plain = worker.make_holder()
    assert all(worker.holder.answer(body) == plain.answer(body) for body in bodies[:10])
    assert len(routes) == 2 and all(route["call"].startswith("model.generate") for route in routes)
    assert worker.tuner.states[0].engine_calls >= 10


@pytest.mark.gpu
def test_tensorrt_rtx_leaves_sounds_of_any_length_to_the_original(rig, tmp_path):
    if not is_rtx():
        pytest.skip("tensorrt takes any length")
    kind = ARCHITECTURES["wav2vec2"]
    folder = str(kind.save(tmp_path / "saved", small=True))
    worker = rig(
        lambda: Tasks().load(kind.task, folder, "cuda:0"), device="cuda:0", min_speedup=1.5
    )
    for index, body in enumerate(kind.traffic(Material(small=True), 400)):
        worker.holder.answer(body)
        if index % 100 == 99:
            worker.step()
    status = worker.build()
    assert status["state"] == "untuned" and "bring inputs to a few sizes" in status["why"]
