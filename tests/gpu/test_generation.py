"""Decoding steps, replayed as CUDA graphs."""

from types import SimpleNamespace

import pytest
import torch

from gpu.served import serving
from support.generators import TOKENS, gpt2, llama, prompt, send, t5

pytestmark = pytest.mark.gpu
# Seeded weights have near ties at many steps.
LAX = {"min_agreement": 0.9, "max_accuracy_loss": 10, "min_same_sequences": 0.5}


@pytest.mark.parametrize(
    ("make", "backend"),
    [(gpt2, "pytorch"), (llama, "pytorch"), (t5, "pytorch"), (t5, "inductor"), (t5, "tensorrt")],
)
def test_an_engine_answers_the_steps_with_the_originals_scores(rig, make, backend):
    def holder():
        return SimpleNamespace(model=make().model.cuda())

    worker = rig(holder, device="cuda", backends=[backend], precisions=["fp16"], gate=LAX)
    send(worker, 300)
    status = worker.build()
    assert status["state"] == "tuned", status["why"]
    send(worker, 4)
    worker.step()
    plain, steps, same = holder().model, worker.tuner.states[0], 0
    before = steps.engine_calls
    for rows in (1, 2) * 5:
        given = prompt(worker, rows) | TOKENS | {"output_logits": True}
        found, expected = (
            model.generate(**given, return_dict_in_generate=True)
            for model in (worker.holder.model, plain)
        )
        if found.sequences.equal(expected.sequences):
            same += 1
            torch.testing.assert_close(found.logits, expected.logits, atol=0.1, rtol=0.02)
    assert same >= 7 and steps.engine_calls - before >= 35
    assert worker.answered_by == serving(worker, "fp16", backend=backend)


def test_the_encoder_is_replayed_beside_the_steps(rig):
    def holder():
        return SimpleNamespace(model=t5().model.cuda())

    worker = rig(holder, device="cuda", backends=["pytorch"], precisions=None, gate=LAX)
    send(worker, 300)
    routes = worker.build()["engine"]["routes"]
    labels = {route["call"].partition("(")[0]: route["label"] for route in routes}
    assert labels["model.generate"] == "pytorch-fp16"
    assert labels["model.generate.encoder"].startswith("pytorch-")  # its texts may be too alike
    for _ in range(2):
        send(worker, 4)
    assert all(state.engine_calls for state in worker.tuner.states)
