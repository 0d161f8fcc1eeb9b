"""The gate's rules, on made-up answers whose true error is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune import GateSettings
from servetune.accuracy.evidence import Evidence
from servetune.accuracy.rules import Answer, infer_rules
from servetune.accuracy.verdict import judge


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def verdict(name, original, candidate, mask=None, metric=None, **gate):
    answer, evidence = Answer([original], mask), Evidence()
    evidence.add(infer_rules([name], [answer]), answer, [candidate], metric=metric)
    return judge(evidence, GateSettings(**gate))


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("logits", noise(50, 3), "scores"),
        ("logits", noise(50, 1), "values"),
        ("last_hidden_state", noise(50, 4, 16), "embedding"),
        ("pred_boxes", noise(50, 9, 4), "values"),
        ("output", noise(50, 5), "unclear"),
        ("output", np.arange(50), "exact"),
    ],
)
def test_kinds_are_inferred_and_an_equal_answer_passes(name, values, kind):
    assert infer_rules([name], [Answer([values])])[0].kind == kind
    many = np.concatenate([values] * 20)
    assert verdict(name, many, many).outcome == "pass"


def test_few_rows_leave_a_close_call_undecided_and_a_thousand_decide_it():
    scores = 3 * noise(1000, 2)
    near = scores + 0.15 * noise(1000, 2, seed=1)
    assert verdict("logits", scores[:60], near[:60]).outcome == "undecided"
    assert verdict("logits", scores, near).outcome == "pass"
    assert verdict("logits", scores[:60], -scores[:60]).outcome == "refuse"


@given(st.integers(0, 10**6))
def test_an_engine_twice_over_the_limit_never_passes_on_a_hundred_rows(seed):
    scores = 3 * noise(100, 2, seed=seed)
    far = scores + 1.2 * noise(100, 2, seed=seed + 1)
    assert verdict("logits", scores, far).outcome != "pass"


def test_shrunken_scores_and_a_vanished_rare_class_are_refused():
    scores = 3 * noise(1000, 2)
    assert "probability_shift" in verdict("logits", scores, scores / 4).reason
    usual = np.tile(np.float32([3, 0]), (1000, 1))
    rare = usual.copy()
    rare[:30], usual[:30] = [0, 0.05], [0.05, 0]
    found = verdict("logits", rare, usual)
    assert found.outcome == "refuse" and "class 1" in found.reason


def test_masked_positions_neither_dilute_nor_harm():
    states, mask = noise(64, 40, 16), np.tile(np.arange(40) < 2, (64, 1))
    wrong_in_padding, wrong_in_text = (np.where(m[..., None], states, 1) for m in (mask, ~mask))
    assert verdict("hidden", states, wrong_in_padding, mask).outcome == "pass"
    assert verdict("hidden", states, wrong_in_text, mask).outcome == "refuse"


def test_embeddings_have_floors_on_the_worst_row_and_on_the_norm():
    vectors = noise(1000, 16)
    one_wrong = np.concatenate([vectors[1:2], vectors[1:]])
    assert "worst row" in verdict("embedding", vectors, one_wrong).reason
    assert "norm_error" in verdict("embedding", vectors, 2 * vectors).reason


def test_values_are_judged_by_their_spread_not_their_size():
    values = 1000 + noise(200)
    assert verdict("price", values, values + 0.5).outcome == "refuse"
    assert verdict("price", values, values + 0.01).outcome == "pass"


def test_integers_nan_and_a_users_metric():
    labels = np.arange(1000)
    assert verdict("ids", labels, labels + (labels < 5)).outcome == "pass"
    assert verdict("ids", labels, labels + (labels < 20)).outcome == "refuse"
    values = noise(200)
    assert "NaN" in verdict("x", values, np.where(values > 2, np.nan, values)).reason
    assert "metric is 0.5" in verdict("x", values, values, metric=lambda a, b: 0.5).reason
