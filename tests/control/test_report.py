from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from control.browser import evaluate
from servetune.control.report import charts
from servetune.control.report.page import Calls, render
from servetune.machine import Process
from servetune.store.records import Build, CandidateReport, Heartbeat
from servetune.store.status import describe_workers
from servetune.traffic.signature import Signature

MARKUP = '<img src="x">&"é'
SIGNATURE = Signature(module=MARKUP, arguments=None, names=("ids", "mask"))
COUNTS = {((1, length), (1, length)): calls for length, calls in {8: 10, 16: 40, 30: 20}.items()}
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def profile(low, opt, high):
    return {name: {"min": [1, low], "opt": [1, opt], "max": [1, high]} for name in SIGNATURE.names}


def candidate(label, verdict, speedup, loss):
    return CandidateReport(
        signature=SIGNATURE.id,
        module=MARKUP,
        label=label,
        precision="int8",
        verdict=verdict,
        reason=MARKUP,
        speedup=speedup,
        figures={} if loss is None else {"logits.estimated_loss_points": loss},
    )


def untouched_status():
    worker = Heartbeat(process=Process.current(), seen=0, id="w", started=0, version=MARKUP)
    return describe_workers(MARKUP, [worker], None)


@pytest.fixture(scope="module")
def page():
    route = {"signature": SIGNATURE.id, "call": str(SIGNATURE), "rows": 9, "figures": {MARKUP: 1.0}}
    route |= {"original_ms": 8.0, "engine_ms": 2.0}
    route |= {"profiles": [profile(8, 16, 30), profile(1, 16, 512)]}
    engine = {"id": "e1", "backend": "onnxruntime", "label": "int8", "speedup": 4.0}
    candidates = (
        candidate("fp32", "pass", 2.0, 0.0),
        candidate("int8", "pass", 4.0, 0.4),
        candidate(MARKUP, "refuse", None, 3.0),
        candidate("fp8", "failed", None, None),
        candidate("fp16", "refuse", None, float("nan")),
    )
    build = Build(trigger=MARKUP, started=100, finished=160, reason=MARKUP, candidates=candidates)
    status = untouched_status() | {
        "why": MARKUP,
        "engine": engine | {"routes": [route]},
        "builds": [build.model_dump()],
        "events": [{"time": time, "what": MARKUP} for time in (100, 160.1, 200)],
    }
    return render(status, [Calls(SIGNATURE, COUNTS)])


@pytest.fixture(scope="module")
def shown(page, tmp_path_factory):
    script = """{
        bars: all('.bar').map(box),
        profiles: all('.profile').map(g => [box(g.children[0]), box(g.children[3]), g.textContent]),
        latency: all('.latency rect').map(box),
        points: all('.point circle').map(box),
        timeline: all('li').map(e => e.textContent),
        heading: all('h1')[0].textContent,
        foreign: all('script, img, link, [src], [href]').length,
        clipped: all('svg text').filter(e => {
            const outer = box(e.ownerSVGElement), inner = box(e);
            return inner.left < outer.left || inner.right > outer.right;
        }).map(e => e.textContent),
    }"""
    return evaluate(page, script, tmp_path_factory.mktemp("report"))


def middle(box):
    return box["left"] + box["width"] / 2


def test_bars_show_the_counts_and_profiles_lie_over_their_sizes(shown):
    bars = shown["bars"]
    heights = [bar["height"] / bars[1]["height"] for bar in bars]
    assert heights == pytest.approx([0.25, 1, 0.5], abs=0.01)
    (tight, opt, _), (wide, _, text) = shown["profiles"]
    assert tight["left"] == pytest.approx(bars[0]["left"], abs=2)
    assert tight["right"] == pytest.approx(bars[2]["right"], abs=3)
    assert middle(opt) == pytest.approx(middle(bars[1]), abs=2)
    assert wide["left"] < tight["left"] < tight["right"] < wide["right"]
    assert "1 / 16 / 512" in text


def test_latency_candidates_and_timeline_are_in_proportion_and_in_order(shown):
    before, after = shown["latency"]
    assert before["width"] == pytest.approx(4 * after["width"], rel=0.01)
    refused, int8, fp32 = shown["points"]
    assert middle(refused) < middle(fp32) < middle(int8)
    assert refused["top"] < int8["top"] < fp32["top"]
    assert [time[14:19] for time in shown["timeline"]] == ["03:20", "02:40", "01:40"]
    assert ["after 60 s" in entry for entry in shown["timeline"]] == [False, True, False]
    assert shown["clipped"] == []


def test_users_text_stays_text_and_nothing_is_loaded(shown):
    assert shown["heading"] == f"{MARKUP} version {MARKUP}"
    assert shown["foreign"] == 0


def test_the_page_fits_a_phone(page, tmp_path):
    assert evaluate(page, "page.documentElement.scrollWidth", tmp_path, width=375) <= 375


def test_a_model_with_no_history_gets_a_page_that_says_so():
    page = render(untouched_status(), [])
    for words in ("No engine serves", "No call has been", "No candidate", "Nothing has happened"):
        assert words in page


def test_an_engine_with_fixed_shapes_gets_no_wide_profile_and_the_request_leads(tmp_path):
    route = {"signature": SIGNATURE.id, "call": "f", "rows": 9, "figures": {}, "fixed_shapes": 2}
    route |= {"original_ms": 6.0, "engine_ms": 1.0}
    route |= {"profiles": [profile(16, 16, 16), profile(32, 32, 32), profile(1, 16, 512)]}
    engine = {"id": "e", "backend": "b", "label": "l", "speedup": 6.0, "coverage": 0.97}
    request = {"before_ms": 55.0, "after_ms": 50.0, "module_share": 0.02}
    request |= {"preprocessing_share": 0.08, "postprocessing_share": 0.9}
    status = untouched_status() | {"engine": engine | {"routes": [route]}, "request": request}
    script = "['.profile', 'dd'].map(query => all(query).map(e => e.textContent.trim()))"
    profiles, figures = evaluate(render(status, [Calls(SIGNATURE, COUNTS)]), script, tmp_path)
    assert profiles == ["#1: fixed at 16", "#2: fixed at 32"]
    assert figures[1:4] == ["55 → 50 ms", "2%", "97.0%"]


def test_axes_that_move_together_share_a_chart_and_fixed_ones_get_none():
    (axis,) = charts.find_axes(SIGNATURE.names, COUNTS, [profile(8, 16, 30)])
    assert axis == (["ids[1]", "mask[1]"], {8: 10, 16: 40, 30: 20}, ((8, 16, 30),))


@seeded
@given(st.dictionaries(st.integers(0, 10**6), st.integers(1, 10**9), min_size=1))
def test_a_histogram_keeps_every_call_inside_its_frame(calls):
    chart = charts.histogram(charts.Axis(["x[0]"], Counter(calls), ()))
    assert sum(bar.calls for bar in chart.bars) == sum(calls.values())
    for bar in chart.bars:
        assert charts.LEFT <= bar.x < bar.x + bar.width <= charts.RIGHT
        assert chart.y.end <= bar.top < chart.y.start
    assert 1 <= len(chart.y.ticks(whole=True)) <= 9


@seeded
@given(st.lists(st.floats(-100, 100), min_size=1, max_size=20))
def test_the_labels_of_candidates_never_overlap(losses):
    chart = charts.scatter([candidate("c", "pass", 2.0, loss).model_dump() for loss in losses])
    levels = [point.label_y for point in chart.points]
    assert all(lower - upper > 13 for upper, lower in zip(levels, levels[1:]))
    assert 0 < levels[0] <= levels[-1] <= chart.y.start
