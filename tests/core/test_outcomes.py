"""The gate on rare outcomes, labels and neighbours, on made-up answers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import gate as simulation
from servetune import GateSettings
from servetune.accuracy.decisions import decided, narrowest
from servetune.accuracy.evidence import Evidence
from servetune.accuracy.rules import Answer, Rule, infer_rules
from servetune.accuracy.verdict import judge
from servetune.versions import zip_equal


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def verdict(name, original, candidate, **options):
    answer, evidence = Answer([original]), Evidence()
    evidence.add(infer_rules([name], [answer]), answer, [candidate])
    return judge(evidence, GateSettings(), **options)


def centred(logits):
    return logits - logits.mean(axis=1, keepdims=True)


def two_classes(margins):
    return np.outer(margins, [-0.5, 0.5])


TAGS = np.hstack([np.full((400, 1), 10.0), np.where(noise(400, 5) > 0.5, 6.0, -6.0)])


@pytest.mark.parametrize(
    ("values", "squash", "kind", "also_labels"),
    [
        (centred(3 * noise(400, 4)), None, "scores", False),
        (noise(400, 1000), None, "scores", False),
        (20 * np.eye(400) - 10, None, "scores", False),
        (TAGS, None, "scores", True),
        (TAGS, "softmax", "scores", False),
        (TAGS, "sigmoid", "labels", False),
        (1 / (1 + np.exp(-TAGS)), None, "unclear", True),
        (noise(400, 1), None, "values", True),
    ],
)
def test_both_rules_apply_unless_softmax_can_be_told(values, squash, kind, also_labels):
    (rule,) = infer_rules(["logits"], [Answer([values])], squash=squash)
    assert (rule.kind, rule.also_labels) == (kind, also_labels)


@pytest.mark.parametrize(
    "form", [two_classes, lambda m: 1 / (1 + np.exp(-two_classes(2 * m))), lambda m: m > 0]
)
def test_a_rare_class_that_loses_four_rows_of_ten_is_refused_in_any_form(form):
    margins = np.r_[np.full(10, 3.0), np.full(1190, -8.0)] + 0.1 * noise(1200)
    worse = np.r_[np.full(4, -1.0), margins[4:]]
    found = verdict("logits", form(margins), form(worse))
    assert found.outcome == "refuse" and "kept in 6 of its 10 rows" in found.reason


def test_margins_tell_apart_what_ten_rows_with_no_flip_cannot():
    margins = np.r_[np.full(10, 6.0), np.full(1190, -6.0)]
    found = [
        verdict("logits", two_classes(margins), two_classes(margins - harm * (margins > 0)))
        for harm in (0.1, 3)
    ]
    assert [one.figures["logits.agreement"] for one in found] == [1, 1]
    assert [one.outcome for one in found] == ["pass", "undecided"]


def test_a_thousand_classes_pass_together_and_one_that_is_singled_out_refuses():
    logits = centred(noise(1200, 1000) + 9 * np.eye(1000)[np.arange(1200) % 997])
    rounded = logits + 0.2 * noise(1200, 1000, seed=1)
    assert verdict("logits", logits, rounded).outcome == "pass"
    rounded[:, 5] -= 9
    assert "class 5 of logits" in verdict("logits", logits, rounded).reason


def test_one_of_many_classes_that_loses_a_fifth_is_refused():
    picks = np.r_[np.full(40, 24), np.arange(1960) % 24]
    logits = centred(noise(2000, 25) + 9 * np.eye(25)[picks])
    worse = logits.copy()
    worse[:9, 24] -= 9
    assert "class 24 of logits" in verdict("logits", logits, worse).reason


def test_a_high_cosine_does_not_excuse_lost_neighbours():
    crowded = 1 + 0.1 * noise(600, 64)
    found = verdict("embedding", crowded, crowded + 0.03 * noise(600, 64, seed=1))
    assert found.figures["embedding.cosine"] > 0.999
    assert found.outcome == "refuse" and "neighbours" in found.reason
    repeated = np.tile(crowded[:20], (30, 1))
    assert verdict("embedding", repeated, repeated + 1e-9 * noise(600, 64)).outcome == "pass"


def test_a_lossless_candidate_needs_few_rows_and_may_be_off_on_none():
    values = 100 + noise(400)
    assert verdict("price", values[:5], values[:5], lossless=True).outcome == "pass"
    off = values + 0.3 * (np.arange(400) == 7)
    assert verdict("price", values, off).outcome == "pass"
    assert verdict("price", values, off, lossless=True).outcome == "refuse"


@given(st.integers(0, 10**6), st.integers(2, 30))
def test_a_decision_changes_only_where_its_margin_is_within_the_error(seed, width):
    rule = Rule(name="logits", kind="scores", also_labels=True)
    original = noise(1 + seed % 2, width, seed=seed)
    candidate = original + 0.3 * noise(*original.shape, seed=seed + 1)
    own = zip_equal(decided(rule, original, original), narrowest(rule, original))
    assert all(set(found.outcomes) == set(quick[2]) for found, quick in own)
    pairs = zip_equal(decided(rule, original, candidate), narrowest(rule, candidate))
    for found, (reading, margin, _) in pairs:
        assert found.reading == reading
        assert (found.kept == (found.margins + found.errors > 0)).all()
        assert found.kept.all() or margin <= np.abs(found.errors).max()


@pytest.mark.parametrize("share", [0.005, 0.05, 0.5])
def test_in_simulation_a_ruinous_engine_never_passes_and_a_good_one_is_never_refused(share):
    good, _, _, ruinous = simulation.ENGINES
    assert simulation.rates(share, ruinous, 4)["pass"] == 0
    assert simulation.rates(share, good, 4)["refuse"] == 0
