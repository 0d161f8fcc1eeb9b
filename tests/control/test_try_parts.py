"""The pure parts of `try`: reading requests, comparing responses, and the search."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune.control.trying import bodies
from servetune.control.trying.bodies import BYTES, JSON, TEXT, Body, read_bodies, split
from servetune.control.trying.responses import difference
from servetune.control.trying.search import Result, Space, climb
from servetune.errors import ServeTuneError

ROWS = [{"text": "café"}, {"text": "a\nb", "n": [1, 2]}]
LINES = "\n".join(map(json.dumps, ROWS))


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_bodies(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.jsonl", LINES),
        ("R.JSONL", f"\ufeff\r\n{LINES}\n\n".replace("\n", "\r\n")),
        ("r.jsonl", f"# exported\n{LINES}\n  // the end"),
        ("r.txt", LINES.encode("utf-16")),
        ("requests", f"{LINES}\n{LINES}"),
        ("r.json", json.dumps(ROWS, indent=2)),
        ("r.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    ],
)
def test_json_is_read_however_it_was_saved(tmp_path, name, content):
    found = read(tmp_path, name, content)
    assert [(json.loads(body.content), body.kind) for body in found] == [(r, JSON) for r in ROWS]


def test_a_line_of_text_is_a_body_whatever_it_holds(tmp_path):
    texts = ["42", '"quoted", he said', "[sic] a\tb", "one\u2028line", "{name} is here"]
    found = read(tmp_path, "r.txt", "\r\n\r\n".join(texts))
    assert [(body.content.decode(), body.kind) for body in found] == [(t, TEXT) for t in texts]
    assert found[1].source == "line 3"


def test_a_folder_has_a_body_a_file_and_its_clutter_is_passed_over(tmp_path):
    files = {"a.JPG": b"\xff\n", "b/c.txt": b"hi\r\n", "d.json": b"[1]\n", "empty": b""}
    for name, content in (files | {".DS_Store": b"x", "Thumbs.db": b"y", ".git/z": b"z"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert read_bodies(tmp_path) == [
        (b"\xff\n", BYTES, "a.JPG"),
        (b"hi", TEXT, "b/c.txt"),
        (b"[1]", JSON, "d.json"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("r.jsonl", f'{LINES}\n\n{{"text": }}', "line 4, does not start valid JSON"),
        ("r.jsonl", "[" * 10**5, "too deeply nested"),
        ("r.txt", b"one\ncaf\xe9", "line 2, is not UTF-8"),
        ("r.txt", " \n\n", "holds no request"),
        ("r.txt", "x" * (10**6 + 1), "holds over"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_named(tmp_path, monkeypatch, name, content, words):
    monkeypatch.setattr(bodies, "MOST_BYTES", 10**6)
    with pytest.raises(ServeTuneError, match=words):
        read(tmp_path, name, content)


@given(st.integers(10, 4000))
def test_no_request_is_both_tuned_on_and_compared_on(count):
    every = [Body(b"%d" % n, TEXT, "") for n in range(count)]
    seen, unseen = split(every)
    assert sorted([*seen, *unseen]) == sorted(every) and 5 <= len(unseen) <= min(500, len(seen))


def ranked(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


def changed(before, after):
    found = difference(json.dumps(before).encode(), json.dumps(after).encode())
    return found and found.where


@pytest.mark.parametrize(
    ("before", "after", "where"),
    [
        ({"label": "a", "score": 0.9}, {"score": 0.93, "label": "a"}, None),
        ({"label": "a", "score": 0.9}, {"label": "b", "score": 0.9}, "label"),
        ({"label": "a", "score": 0.9}, {"label": "a", "score": 0.7}, "score"),
        ({"score": 0.9, "label": "a"}, {"score": 0.5, "label": "b"}, "label"),
        ({"class": 100}, {"class": 101}, "class"),
        ([1000, 2000], [1000, 2001], "[1]"),
        ({"cat": 0.41, "dog": 0.4}, {"cat": 0.4, "dog": 0.41}, ""),
        ([{"box": [0, 100.0, 50.0]}], [{"box": [0.5, 101.0, 50.0]}], None),
        ([[0.01, -0.01]], [[-0.01, 0.01]], "[0][0]"),
        ([{"a": 1}], [], ""),
        (ranked(a=0.9, b=0.501, c=0.5), ranked(a=0.9, c=0.501, b=0.5), None),
        (ranked(a=0.9, b=0.7, c=0.5), ranked(a=0.9, c=0.7, b=0.5), "[1].label"),
        (ranked(a=0.5, b=0.9, c=0.5), ranked(c=0.5, b=0.9, a=0.5), "[0].label"),
        ([1.0, math.nan], [1.001, math.nan], None),
        ({"x": 1.0}, {"x": math.nan}, "x"),
        ({"x": math.inf}, {"x": 1.0}, "x"),
        ({"x": True}, {"x": 1}, "x"),
    ],
)
def test_numbers_have_a_tolerance_and_labels_none(before, after, where):
    assert changed(before, after) == where


@given(st.binary(), st.binary())
def test_any_two_bodies_can_be_compared(one, other):
    assert difference(one, one) is None and difference(b"x" + one, b"y" + other)


spaces = st.builds(
    Space,
    clients=st.integers(1, 200),
    cores=st.integers(1, 64),
    gpus=st.integers(0, 2),
    most_workers=st.integers(0, 100),
    batching=st.booleans(),
    p99_ms=st.none() | st.floats(1, 100),
)


@given(spaces, st.randoms(use_true_random=False))
def test_the_search_stays_in_bounds_and_keeps_the_latency_if_any_trial_does(space, draw):
    def measure(server):
        return Result(draw.uniform(1, 100), draw.uniform(1, 100), draw.random() > 0.1)

    best, tried = climb(space, measure)
    assert len(tried) <= 14 and space.meets(tried[best]) == any(map(space.meets, tried.values()))
    for server in tried:
        assert 1 <= server.workers <= max(1, space.most_workers)
        assert server.workers * server.threads <= space.cores
        assert server.batch_size <= (space.clients if space.batching else 1)


def test_the_search_finds_the_largest_batch_within_the_latency():
    def measure(server):
        return Result(10.0 * server.batch_size, 5.0 * server.batch_size)

    assert climb(Space(32, 1, 0, 9, True, 45), measure)[0].batch_size == 8
