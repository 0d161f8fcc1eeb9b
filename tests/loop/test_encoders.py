"""An encoder's engine is judged by what the decoder makes of it."""

import pytest

from servetune.tuning.original.decoder import Decoder
from support.generators import bart, prompt, send
from support.rig import candidates, only, timed

LAX = {"max_accuracy_loss": 50, "min_agreement": 0.3, "max_probability_shift": 1, "max_error": 9}


@pytest.fixture
def listening(rig, monkeypatch):
    """Makes a worker that has samples of its encoder, and too few of its steps."""
    only(monkeypatch, "int8-smoothed")
    timed(monkeypatch, original=10, int8_smoothed=1, **{"int8_smoothed+fused": 9})

    def make(least):
        gate = LAX | {"min_same_sequences": least}
        worker = rig(bart, precisions=["int8"], gate=gate, search_time=0)
        for index, tokens in enumerate((8, *[1] * 260)):
            given = prompt(worker)
            worker.holder.model.generate(**given, max_new_tokens=tokens, min_new_tokens=tokens)
            if index % 20 == 0:
                worker.step()
        monkeypatch.setattr("servetune.serving.stepper.Stepper.steps_a_sequence", 4)
        return worker

    return make


@pytest.mark.parametrize(("least", "verdict"), [(0.1, "pass"), (0.999, "refuse")])
def test_the_share_of_greedy_outputs_that_it_changes_is_bounded(listening, least, verdict):
    found = candidates(listening(least).build())["int8-smoothed"]
    assert (found["module"], found["verdict"]) == ("model.generate.encoder", verdict)
    assert (found["figures"]["same_sequences"] > least) == (verdict == "pass")


@pytest.mark.parametrize(
    ("greedy", "reason"),
    [
        (lambda *_: {}["a user's text"], "states alone (KeyError"),
        (lambda *_: [2, 7, 7, 7, 1], "too alike"),
        (lambda _, states, inputs: [int(inputs[0].sum() + inputs[1].sum())], "too short"),
    ],
)
def test_it_is_not_quantized_if_the_decoder_cannot_judge(listening, monkeypatch, greedy, reason):
    monkeypatch.setattr(Decoder, "greedy", greedy)
    status = listening(0.1).build()
    assert status["engine"] is None and list(candidates(status)) == ["all but fp32"]
    assert reason in status["why"] and "user's text" not in status["why"]


def test_the_steps_may_change_only_what_the_encoder_has_left(listening, monkeypatch):
    worker, limits = listening(0.1), []
    kept = candidates(worker.build())["int8-smoothed"]["figures"]["same_sequences"]
    monkeypatch.setattr(
        "servetune.tuning.served.attempt._search",
        lambda *given: limits.append(given[-1]._gate.settings.min_same_sequences),
    )
    send(worker, 130)
    worker.build()
    assert kept < 1 and limits == [pytest.approx(0.1 + 1 - kept)]
