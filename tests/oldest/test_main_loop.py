"""A transformer behind the ready-made handler goes to INT8 under load, in a real TorchServe."""

import random
import statistics
from pathlib import Path

import pytest

from control.seeded import VOCABULARY, save_classifier
from servetune.control import operations
from servetune.hosts.torchserve.archives import make_archive, wrap_archive
from servetune.hosts.torchserve.handler import HEADER
from servetune.hosts.torchserve.server import TorchServe
from servetune.versions import zip_equal
from support.clients import Clients
from support.rig import candidates

HANDLER = Path(__file__).parents[2] / "handlers/text_classification.py"
# A seeded model's answers are close calls, and a small one is no faster in INT8.
SETTINGS = {
    **{"precisions": "int8", "backends": "onnxruntime", "min_speedup": 0, "min_samples": 400},
    **{"gate.max_accuracy_loss": 10, "gate.min_agreement": 0.8},
}


def texts(draw, count):
    return [" ".join(draw.choices(VOCABULARY[5:36], k=draw.randint(4, 20))) for _ in range(count)]


def chance_of_yes(answer):
    return answer["score"] if answer["label"] == "yes" else 1 - answer["score"]


@pytest.mark.server
def test_an_engine_is_built_swapped_in_and_out_with_no_failed_request(tmp_path):
    store, home, engines, errors = tmp_path / "store", tmp_path / "home", [], []
    store.mkdir()
    make_archive(store / "plain.mar", "m", HANDLER, [save_classifier(tmp_path / "model")], {})
    wrap_archive(store / "plain.mar", store / "tuned.mar", SETTINGS)
    models, env = {"plain": "plain.mar", "m": "tuned.mar"}, {"SERVETUNE_HOME": str(home)}

    with TorchServe(store, models, workdir=tmp_path / "server", env=env) as server:
        known = texts(random.Random(0), 800)
        expected = {text: chance_of_yes(server.predict("plain", text).json()) for text in known}

        def ask(draw):
            sent = draw.sample(known, draw.randint(1, 4))
            reply = server.predict("m", sent)
            assert reply.status == 200, reply.text
            for text, answer in zip_equal(sent, reply.json()):
                errors.append(abs(chance_of_yes(answer) - expected[text]))
            engines.append(reply.headers[HEADER])

        with Clients(ask, "m", home) as load:
            status = load.until(lambda status: status["engine"] and not status["builder"])
            load.until(lambda _: engines[-50:].count("original") <= 25)
            operations.pin("m", "original", home)
            load.until(lambda _: set(engines[-20:]) == {"original"})
        assert server.stop() == []

    # Rounding gives a mean of 0.013 and at most 0.07, where weights have only 7 bits.
    assert statistics.mean(errors) < 0.03 and 0 < max(errors) < 0.2
    assert engines[0] == "original" and status["engine"]["precision"] == "int8"
    assert "needs onnxruntime 1.23" in candidates(status)["int8-blocks"]["reason"]
