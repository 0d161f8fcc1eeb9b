"""Freeing an engine holds the interpreter, so its steps are put between requests."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from servetune.backends import runner
from servetune.backends.runner import IN_REQUEST, between_requests


def can_a_request_start():
    def attempt():
        if started := IN_REQUEST.acquire(blocking=False):
            IN_REQUEST.release()
        return started

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


def test_requests_run_between_two_steps_and_not_during_one(monkeypatch):
    seen, own, sleep = [], threading.current_thread(), runner.time.sleep

    def steps():
        for _ in range(2):
            seen.append(("step", can_a_request_start()))
            yield

    def pause(seconds):
        if threading.current_thread() is own:
            seen.append(("pause", can_a_request_start()))
        sleep(seconds)

    monkeypatch.setattr(runner, "_PATIENCE", 60)
    monkeypatch.setattr(runner.time, "sleep", pause)
    between_requests(steps())
    assert seen == [("step", False), ("pause", True)] * 2


def test_a_request_that_does_not_end_is_waited_for_once(monkeypatch):
    def acquire(timeout):
        waits.append(timeout)
        return IN_REQUEST.acquire(timeout=timeout)

    steps, waits = iter([None] * 20), []
    monkeypatch.setattr(runner, "IN_REQUEST", SimpleNamespace(acquire=acquire))
    with ThreadPoolExecutor(1) as pool, IN_REQUEST:
        pool.submit(between_requests, steps).result(60)
    assert not list(steps) and sum(waits) == pytest.approx(runner._PATIENCE, abs=0.01)


def test_a_step_that_fails_holds_up_no_request():
    with pytest.raises(ZeroDivisionError):
        between_requests(1 / n for n in (1, 0))
    assert can_a_request_start()
