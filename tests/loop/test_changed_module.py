"""Who answers for a module that a handler changes."""

import torch

from servetune.model import identity


def test_weights_swapped_for_one_request_and_swapped_back(tuned):
    worker = tuned()
    own = worker.model.classifier.weight.detach().clone()
    for weight, original in [(-own, True), (own, False)] * 3:
        for module in (worker.model, worker.plain):
            module.classifier.weight.data.copy_(weight)
        assert (worker.check() == "original") is original
    worker.step()
    assert worker.status()["state"] == "tuned"


def test_a_swap_while_the_worker_starts_does_not_change_its_target(tuned, monkeypatch):
    worker, digest, swaps = tuned(), identity.weights_digest, [1]
    weight, target = worker.model.classifier.weight, worker.tuner.target.id

    def during_a_request(*arguments):
        if not (swaps and swaps.pop()):
            return digest(*arguments)
        weight.data.neg_()
        found = digest(*arguments)
        worker.call(*worker.make_call()[0])
        weight.data.neg_()
        return found

    monkeypatch.setattr(identity, "weights_digest", during_a_request)
    worker.tuner.target = None
    worker.step()
    assert worker.tuner.target.id == target and worker.check() != "original"


def test_a_module_that_was_never_seen_with_its_own_weights_gets_no_engine(tuned, monkeypatch):
    monkeypatch.setattr("servetune.serving.target._PAUSE", 0, raising=False)
    worker = tuned()
    with torch.no_grad():
        worker.model.classifier.weight.neg_()
        worker.tuner.target = None
        worker.step()
        worker.model.classifier.weight.neg_()
    assert worker.tuner.interceptors[0].watch.lasting and worker.check() == "original"
