"""Lists of detections are compared by what they hold, whatever its order."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune.accuracy.compare import distances
from servetune.accuracy.evidence import Evidence
from servetune.accuracy.rules import Answer, infer_rules
from servetune.accuracy.verdict import judge
from servetune.settings import GateSettings

NAMES = ["output.0.boxes", "output.0.labels", "output.0.scores", "output.0.masks"]
SIDES = np.array([0, 0, 50, 50])


def image(seed, count=6):
    """Boxes that do not overlap, the last with a low score."""
    draw = np.random.default_rng(seed)
    corners = 100.0 * np.arange(count)[:, None] + draw.uniform(0, 10, (count, 1))
    scores = np.append(draw.uniform(0.6, 1, count), 0.05)[1:]
    found = corners + SIDES, np.arange(count) % 3, scores, draw.normal(size=(count, 2, 2))
    return [array[None] for array in found]


def verdict(change, count=6):
    answers = [Answer(image(seed, count)) for seed in range(150)]
    rules, evidence = infer_rules(NAMES, answers), Evidence()
    for answer in answers:
        evidence.add(rules, answer, change(*answer.outputs))
    return judge(evidence, GateSettings()).outcome


@given(st.integers(0, 99), st.permutations(range(6)))
def test_order_makes_no_difference(seed, order):
    answer = Answer(image(seed))
    shuffled = [array[:, order] for array in answer.outputs]
    assert max(distances(infer_rules(NAMES, [answer]), answer, shuffled)) == 0


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda *found: [array[:, :-1] for array in found], "pass"),
        (lambda b, c, s, m: [b + 0.1, c, s - 0.005, m], "pass"),
        (lambda *found: [array[:, 1:] for array in found], "refuse"),
        (lambda *found: [array[:, [0, *range(6)]] for array in found], "refuse"),
        (lambda *found: [array[:, :0] for array in found], "refuse"),
        (lambda b, c, s, m: [b + 5, c, s, m], "refuse"),
        (lambda b, c, s, m: [b, np.minimum(c, 1), s, m], "refuse"),
        (lambda b, c, s, m: [b, c, 0.8 * s, m], "refuse"),
        (lambda b, c, s, m: [b, c, s, m[:, ::-1]], "refuse"),
        (lambda b, c, s, m: [b, c, s * np.nan, m], "refuse"),
    ],
)
def test_what_is_lost_added_moved_or_relabelled_counts_by_its_score(change, outcome):
    assert verdict(change) == outcome


def test_images_with_nothing_in_them_prove_nothing():
    assert verdict(lambda *found: found, count=0) == "undecided"


def test_a_kind_in_the_settings_turns_matching_off():
    rules = infer_rules(NAMES, [Answer(image(0))], {"output.0.scores": "values"})
    assert not any(rule.detections for rule in rules)
