"""Small seeded models of the matrix's architectures, each through its handler and a build."""

import numpy as np
import pytest
from torch.utils._pytree import tree_leaves

from benchmarks.matrix.architectures import ARCHITECTURES
from benchmarks.matrix.handlers.tasks import Tasks
from benchmarks.matrix.material import Material


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_is_tuned_and_answers_as_before(rig, tmp_path, name, device):
    kind = ARCHITECTURES[name]
    if kind.task == "sentences":
        pytest.importorskip("sentence_transformers")
    folder = str(kind.save(tmp_path / "saved", small=True))
    worker = rig(
        lambda: Tasks().load(kind.task, folder, device),
        device=device,
        min_samples=80,
        max_profiles=1,
        engine_memory="1MB",
        **kind.settings,
    )
    # TF32 flips the near-ties of seeded weights, and then the gate wants its thousand rows.
    bodies = kind.traffic(Material(small=True), 130 if device == "cpu" else 1500)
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
    assert worker.tuner.lanes[0].engine_calls >= 8
