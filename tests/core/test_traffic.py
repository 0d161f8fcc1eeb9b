"""Layouts, profiles, padded shapes, the reservoir, rows and drift."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune import ServeTuneError, fit_profiles
from servetune.traffic import reservoir
from servetune.traffic.conditions import holds
from servetune.traffic.counts import ShapeCounts, class_shares, expected_mix
from servetune.traffic.drift import OUTSIDE_PROFILES, OUTSIDE_RANGE, Window, drift
from servetune.traffic.fitting import choose_buckets
from servetune.traffic.layout import Box, Layout, find_layout
from servetune.traffic.padding import Padding
from servetune.traffic.reservoir import Entry
from servetune.traffic.rows import find_mask, is_held_out, row_hashes
from servetune.versions import zip_equal

sizes = st.tuples(st.integers(1, 32), st.integers(1, 512))
counts = st.dictionaries(sizes, st.integers(1, 1000), min_size=1, max_size=30)


def text(counted):
    return [({"ids": shape, "mask": shape}, n) for shape, n in counted.items()]


@given(counts, st.integers(1, 6))
def test_fitted_profiles_hold_every_shape_and_keep_tied_axes_together(counted, limit):
    profiles = fit_profiles(text(counted), limit)
    assert 1 <= len(profiles) <= limit
    assert all(profiles[-1].fits(shapes) for shapes, _ in text(counted))
    for profile in profiles:
        assert profile["ids"] == profile["mask"]
        assert all(profiles[-1].fits({"ids": c, "mask": c}) for c in profile["ids"])


def test_one_outlier_does_not_decide_opt():
    counted = {(1, length): 50 for length in range(10, 21)} | {(1, 500): 1}
    assert all(10 <= profile["ids"].opt[1] <= 20 for profile in fit_profiles(text(counted)))


def test_profiles_leave_headroom_and_the_batch_axis_varies():
    wide = fit_profiles(text({(1, 10): 5, (1, 20): 5}))[-1]
    assert wide.fits({"ids": (5, 30), "mask": (5, 30)})


@pytest.mark.parametrize(
    ("counted", "words"), [([], "no shapes"), ([({"x": (1,)}, 1), ({"x": (1, 2)}, 1)], "rank")]
)
def test_what_cannot_be_fitted_is_explained(counted, words):
    with pytest.raises(ServeTuneError, match=words):
        fit_profiles(counted)


@given(st.sets(sizes, min_size=1, max_size=10))
def test_a_layout_turns_shapes_into_sizes_and_back(seen):
    calls = [((batch, length), (batch, length, 7), (3,)) for batch, length in seen]
    layout = find_layout(["a", "b", "c"], calls)
    for call in calls:
        assert layout.shapes(layout.sizes(call)) == call
        assert layout.sizes((call[0], (*call[1][:2], 8), call[2])) is None


@given(counts, st.integers(1, 6), st.integers(1, 8))
def test_buckets_stay_within_number_and_memory_and_never_cost_time(counted, limit, room):
    def padded(shape):
        return 100 + math.prod(shape)

    chosen = choose_buckets(
        counted,
        Box((1, 1), (1, 1), (32, 512)),
        [1, 8],
        padded_cost=padded,
        plain_cost=lambda shape: 2 * padded(shape),
        limit=limit,
        memory=lambda shape: 1,
        budget=room,
    )
    assert 1 <= len(chosen) <= min(limit, room)
    assert chosen == sorted(chosen, key=padded)
    assert any(padded(b) < 2 * padded(s) and b >= s for b in chosen for s in counted)


def test_buckets_follow_the_cost_not_the_count():
    counted = {(1, 16): 90, (1, 400): 10}
    options = {"padded_cost": math.prod, "plain_cost": lambda s: 2 * math.prod(s), "limit": 1}
    assert choose_buckets(counted, Box((1, 1), (1, 1), (1, 512)), [1, 8], **options) == [(1, 400)]


LAYOUT = Layout(inputs={"ids": ("batch", "axis1")})
small = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(small, small, st.lists(small, max_size=4), st.sets(st.sampled_from(LAYOUT.axes)))
def test_buckets_that_cover_a_box_leave_no_call_without_one(a, b, buckets, axes):
    box = Box(tuple(map(min, a, b)), a, tuple(map(max, a, b)))
    padding = Padding(layout=LAYOUT, axes=tuple(axes), buckets=(*buckets, box.max), outputs=())
    calls = itertools.product(*(range(i, j + 1) for i, j in zip_equal(box.min, box.max)))
    assert not padding.covers(box) or all(padding.bucket((call,)) for call in calls)
    assert padding.but(axes=LAYOUT.axes).covers(box) and not padding.but(buckets=()).covers(box)


def test_a_size_that_was_seen_stands_in_for_a_multiple_that_is_not_allowed():
    options = {"padded_cost": math.prod, "plain_cost": lambda _: 999, "limit": 1}
    options["allowed"] = lambda sizes: sizes[1] % 8 != 0
    wide = Box((1, 1), (1, 1), (1, 512))
    assert choose_buckets({(1, 9): 5, (1, 21): 5}, wide, [1, 8], **options) == [(1, 21)]


def test_the_most_frequent_of_many_sizes_that_cannot_be_padded_is_chosen():
    counted = dict.fromkeys(itertools.product([1], range(100, 160), range(100, 160)), 1)
    options = {"padded_cost": lambda _: 1, "plain_cost": lambda _: 2, "limit": 1}
    wide = Box((1, 1, 1), (1, 1, 1), (8, 320, 320))
    for usual in [(1, 101, 158), (1, 133, 107)]:
        assert choose_buckets(counted | {usual: 900}, wide, [1, None, None], **options) == [usual]


entries = st.lists(
    st.builds(
        Entry,
        digest=st.text("0123456789abcdef", min_size=4, max_size=4),
        shape_class=st.sampled_from(["1x4", "1x9", "4x4"]),
        rows=st.integers(1, 8),
        new_rows=st.just(1),
        size=st.integers(1, 100),
        time=st.integers(0, 100).map(float),
        priority=st.integers(-1000, 1000).map(float),
    ),
    max_size=60,
)


@given(entries, st.integers(1, 60), st.integers(1, 1000), st.integers(0, 100))
def test_the_reservoir_keeps_its_caps_and_is_stable(offered, rows, size, oldest):
    limits = {"max_rows": rows, "max_bytes": size, "oldest": oldest}
    kept, _ = reservoir.select(offered, **limits)
    assert sum(e.rows for e in kept) <= rows and sum(e.size for e in kept) <= size
    assert all(entry.time >= oldest and Entry.parse(entry.name) == entry for entry in kept)
    assert len({entry.digest for entry in kept}) == len(kept)
    assert set(reservoir.select(kept, **limits)[0]) == set(kept)


def test_the_reservoir_favours_recent_calls_and_keeps_rare_shapes():
    draw = random.Random(0)

    def entry(number, time, kind="1x4"):
        return Entry(str(number), kind, 1, 1, 1, time, reservoir.priority(time, draw.random()))

    offered = [entry(n, n % 2 * reservoir.HALF_LIFE) for n in range(20_000)]
    rare = entry("rare", -10 * reservoir.HALF_LIFE, "1x9")
    kept, _ = reservoir.select([*offered, rare], max_rows=900, max_bytes=10**9, oldest=-math.inf)
    ages = Counter(entry.time for entry in kept)
    assert rare in kept and 1.6 < ages[reservoir.HALF_LIFE] / ages[0] < 2.4


@given(st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=9), min_size=1, max_size=5))
def test_a_row_has_one_hash_whatever_its_batch_and_padding(rows):
    def hashes(batch, extra):
        width = max(map(len, batch)) + extra
        ids = np.array([row + [7] * (width - len(row)) for row in batch])
        mask = np.array([[1] * len(row) + [0] * (width - len(row)) for row in batch])
        assert find_mask(["ids", "attention_mask"], [ids, mask]) == 1
        return row_hashes([ids, mask], 1)

    assert hashes(rows, 3) == [hashes([row], 0)[0] for row in rows]


def test_three_rows_in_four_are_held_out():
    hashes = row_hashes([np.arange(1, 4001)[:, None]], None)
    assert 0.72 < np.mean([*map(is_held_out, hashes)]) < 0.78


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("n % 2 == 0 and max(n, 3) <= 8", True),
        ("n > 8", False),
        ("other > 1", False),
        ("1 / (n - 8) > 0", False),
        ("len('text') > 0", False),
    ],
)
def test_conditions_are_read_not_executed(condition, expected):
    assert holds(condition, {"n": 8}) is expected


def test_counts_merge_over_workers_and_recent_ones_weigh_more():
    old, new = ((1, 8),), ((1, 64),)
    first = ShapeCounts(total=((old, 900), (new, 50)), recent=((new, 50),), updated=1000)
    second = ShapeCounts(total=((new, 50),), recent=((new, 50),), updated=1000)
    mix = expected_mix([first, second])
    assert mix == {old: pytest.approx(0.09), new: pytest.approx(0.91)}


@given(st.integers(0, 2**32), st.integers(50, 2000))
def test_steady_traffic_is_no_drift(seed, calls):
    draw = random.Random(seed)

    def window():
        shapes = Counter(((1, int(draw.lognormvariate(3, 1)) + 1),) for _ in range(calls))
        return Window(calls=calls, mix=class_shares(shapes))

    assert drift(window(), window()) is None


def test_each_kind_of_drift_is_named():
    before = Window(calls=1000, mix={"1x4": 1.0})
    assert "profiles" in drift(before, before.but(misses={OUTSIDE_PROFILES: 0.1}))
    assert "range" in drift(before, before.but(misses={OUTSIDE_RANGE: 0.1}))
    assert "mix" in drift(before, before.but(mix={"1x4": 0.4, "1x8": 0.6}))
