"""The race, on a clock that the test moves."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from servetune.backends.runner import Declined
from servetune.traffic.reservoir import Entry
from servetune.tuning.judging import race
from servetune.tuning.original.samples import Call, Samples
from servetune.versions import zip_equal


class Track:
    """Contenders that take a set time for each value of their input, and note every run."""

    def __init__(self, monkeypatch, widths):
        self.now, self.runs, self.disturbance = 0.0, [], lambda: 0
        monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: self.now))
        original = SimpleNamespace(
            signature=None, device=torch.device("cpu"), as_served=self.contender("original", 4)
        )
        entry = Entry("", "", 1, 1, 0, 0, 0)
        calls = [Call(entry, [torch.ones(1, width)], hashes=[n]) for n, width in enumerate(widths)]
        self.samples = Samples(original, calls, 0)

    def contender(self, name, ms, widest=10**6):
        def run(inputs):
            if inputs[0].numel() > widest:
                raise Declined("too wide")
            self.runs.append((name, torch.get_num_threads()))
            self.now += (ms * inputs[0].numel() + self.disturbance()) / 1e3

        return run


def test_a_call_that_an_engine_declines_costs_it_the_originals_time(monkeypatch):
    track = Track(monkeypatch, [1] * 50 + [3] * 50)
    engines = [track.contender("whole", 1), track.contender("picky", 1, widest=1)]
    times = race.Race(track.samples, engines, 1).results()[:, 0]
    assert times == pytest.approx([8, 2, (1 + 12) / 2], rel=0.05)


def test_contenders_take_turns_at_going_first_with_the_workers_threads(monkeypatch):
    track, usual = Track(monkeypatch, [1] * 8), torch.get_num_threads()
    race.Race(track.samples, [track.contender("a", 3), track.contender("b", 3)], usual + 1)
    names, threads = zip_equal(*track.runs[6:])  # after the two laps of one call
    laps = [names[start : start + 96 : 32] for start in range(0, len(names), 96)]
    assert all(sorted(lap) == ["a", "b", "original"] for lap in laps)
    assert min(Counter(lap[0] for lap in laps)[name] for name in laps[0]) > 0.25 * len(laps)
    assert set(threads) == {usual + 1} and torch.get_num_threads() == usual


def test_an_engine_is_timed_with_its_own_weights_in_cache(monkeypatch):
    track = Track(monkeypatch, [1] * 8)
    track.disturbance = lambda: 5 * (len({name for name, _ in track.runs[-2:]}) > 1)
    running = race.Race(track.samples, [track.contender("a", 1), track.contender("b", 1.2)], 1)
    assert running.results()[:, 0] == pytest.approx([4, 1, 1.2])


@pytest.mark.parametrize("seed", range(3))
def test_a_busy_machine_does_not_move_the_estimate(monkeypatch, seed):
    track, draw = Track(monkeypatch, [1] * 8), np.random.default_rng(seed)
    track.disturbance = lambda: 50 * (draw.random() < 0.2)
    running = race.Race(track.samples, [track.contender("engine", 1)], 1)
    runs = len(track.runs)
    running.extend()
    assert running.results()[:, 0] == pytest.approx([4, 1]) and len(track.runs) > 1.9 * runs


def test_calls_are_drawn_by_the_traffics_mix_and_not_by_the_samples(monkeypatch):
    samples = Track(monkeypatch, [4] * 50 + [400] * 50).samples
    monkeypatch.setattr(samples, "mix", lambda: {((1, 4),): 0.9, ((1, 400),): 0.1})
    assert Counter(call[0].numel() for call in race.draw_calls(samples, 20)) == {4: 18, 400: 2}


@pytest.mark.parametrize(("ms", "is_short"), [(2, True), (1.2, False)])
def test_a_race_ends_early_for_a_candidate_far_behind_what_serves(monkeypatch, ms, is_short):
    track = Track(monkeypatch, [1] * 8)
    running = race.Race(track.samples, [track.contender("new", ms), track.contender("held", 1)], 1)
    assert running.results()[:, 0] == pytest.approx([4, ms, 1])
    assert (len(track.runs) < 300) == is_short


def test_a_model_that_takes_seconds_is_raced_on_a_few_calls(monkeypatch):
    track = Track(monkeypatch, [5000] * 8)
    running = race.Race(track.samples, [track.contender("engine", 1)], 1)
    assert running.results()[:, 0] == pytest.approx([20_000, 5000]) and track.now < 200


@pytest.mark.parametrize(("ms", "share"), [(1, 1 / 3), (3, 1)])
def test_an_original_far_behind_both_engines_runs_only_at_first(monkeypatch, ms, share):
    track = Track(monkeypatch, [1] * 8)
    running = race.Race(track.samples, [track.contender("new", ms), track.contender("held", ms)], 1)
    runs = Counter(name for name, _ in track.runs)
    assert runs["original"] / runs["new"] == pytest.approx(share, abs=0.08)
    running.extend()
    assert running.results()[:, 0] == pytest.approx([4, ms, ms])
