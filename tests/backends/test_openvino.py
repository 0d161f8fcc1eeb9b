"""Real OpenVINO: its candidates in a worker and in the library, and where it must not answer."""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np
import pytest
import torch

from library import toys
from library.toys import FLOAT, INT64, node
from servetune import CalibrationSet, GateSettings, ServeTuneError, backends, build_engine
from servetune.backends.openvino import doctor, library
from servetune.backends.openvino.convert import needs_64_bits
from servetune.backends.runner import Declined
from servetune.control import operations
from support.rig import candidates, only, timed

pytest.importorskip("openvino")
needs_bf16 = pytest.mark.skipif(not library.has_bf16(), reason="needs a CPU with AVX-512 BF16")
LOOSE = GateSettings(min_neighbours=0.8)


def built(model, candidate, **options):
    engine = model.with_name("engine.xml")
    return build_engine(model, engine, candidate=f"openvino-{candidate}", **options), engine


def loaded(engine):
    return backends.get("openvino").load(engine, "cpu", 1)


@pytest.mark.parametrize(
    "candidate", [pytest.param("bf16", marks=needs_bf16), "int8-weights", "int8"]
)
def test_each_candidate_passes_the_gate_on_attention(tmp_path, candidate):
    text = CalibrationSet.from_feeds(toys.text_feeds(repeats=10, size=8))
    result, engine = built(
        toys.attention(tmp_path / "m.onnx"), candidate, calibration=text, gate=LOOSE
    )
    assert (result.backend, result.verdict) == ("openvino", "pass")
    assert ("FakeQuantize" in engine.read_text()) == (candidate == "int8")
    assert ('element_type="u8"' in engine.read_text()) >= (candidate == "int8-weights")


def test_weights_take_a_byte_each_unless_they_are_kept_in_float(tmp_path):
    model = toys.mlp(tmp_path / "m.onnx")
    sizes = [
        built(model, "int8-weights", keep_float=spared)[1].with_suffix(".bin").stat().st_size
        for spared in ([], ["first_node"])
    ]
    assert sizes[0] < 1.2 * 2 * 64 * 128 and sizes[1] > 5 * 64 * 128


def test_threads_get_their_own_answers_from_inputs_of_any_strides(tmp_path):
    engine = loaded(built(toys.mlp(tmp_path / "m.onnx"), "int8-weights")[1])
    calls = [toys.rows(2 * (1 + seed % 5), seed)[::2] for seed in range(40)]
    alone = [engine.run([np.ascontiguousarray(call)])[0] for call in calls]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda call: engine.run([call])[0], calls))
    assert all(map(np.array_equal, alone, together))


def with_ids(path, operator):
    nodes = [
        node(operator, "ids seven", "mixed"),
        node("Cast", "mixed", "floats", to=FLOAT),
        node("MatMul", "floats w", "y"),
    ]
    inputs = {"unused": (FLOAT, []), "ids": (INT64, ["n", 64])}
    constants = {"seven": np.array(7), "w": toys.weights(0, 64, 64)}
    return toys.save(path, nodes, inputs, {"y": (FLOAT, ["n", 64])}, constants)


def test_an_integer_past_32_bits_is_declined_and_not_wrapped_around(tmp_path):
    engine = loaded(built(with_ids(tmp_path / "m.onnx", "Add"), "int8-weights")[1])
    assert engine.input_names == ["unused", "ids"]
    unused = np.array(0, np.float32)
    assert engine.run([unused, np.full((1, 64), -7)])[0].tolist() == [[0] * 64]
    with pytest.raises(Declined):
        engine.run([unused, np.full((1, 64), 2**32 - 7)])


@pytest.mark.parametrize("operator", ["Add", "Div", "Mod", "Mul"])
def test_a_model_that_multiplies_or_divides_integers_is_left_to_other_backends(tmp_path, operator):
    assert needs_64_bits(with_ids(tmp_path / "m.onnx", operator)) == (operator != "Add")


def test_so_is_one_in_float64_or_one_that_makes_integers_of_floats(tmp_path):
    assert needs_64_bits(toys.mlp(tmp_path / "double.onnx", dtype=np.float64))
    nodes, io = [node("Cast", "x", "y", to=INT64)], ({"x": (FLOAT, [1])}, {"y": (INT64, [1])})
    assert needs_64_bits(toys.save(tmp_path / "cast.onnx", nodes, *io))


def test_positions_counted_under_a_mask_need_no_64_bits(tmp_path):
    nodes = [
        node("Greater", "ids zero", "real"),
        node("Cast", "real", "flags", to=INT64),
        node("CumSum", "flags zero", "counted"),
        node("Mul", "counted flags", "y"),
    ]
    io = {"ids": (INT64, ["n"])}, {"y": (INT64, ["n"])}
    assert not needs_64_bits(toys.save(tmp_path / "m.onnx", nodes, *io, {"zero": np.array(0)}))


def test_an_engine_serves_on_after_its_files_are_cut_short(tmp_path):
    file = built(toys.mlp(tmp_path / "m.onnx"), "int8-weights")[1]
    engine, expected = loaded(file), loaded(file).run([toys.rows(3)])
    file.with_suffix(".bin").write_bytes(b"")
    assert np.array_equal(engine.run([toys.rows(3)]), expected)


def test_another_ending_is_an_error(tmp_path):
    with pytest.raises(ServeTuneError, match=r"End its name in \.xml"):
        model = toys.mlp(tmp_path / "m.onnx")
        build_engine(model, tmp_path / "engine", backend="openvino", precision="int8")


def test_it_races_onnx_runtime_and_one_engine_mixes_the_two(rig, monkeypatch):
    only(monkeypatch, "fp32", "openvino-int8-weights")
    times = timed(monkeypatch, original=10, fp32=5, openvino_int8_weights=2)
    worker = rig("Smooth", backends="auto", precisions="auto", min_speedup=1.1)

    def by_keyword():
        return (), {"x": worker.make_call()[0][0]}

    assert worker.tune(1500)["engine"]["backend"] == "openvino"
    times["openvino_int8_weights"] = 8
    engine = worker.tune(400, by_keyword)["engine"]
    worker.send(2, by_keyword)
    assert {route["release"] for route in engine["routes"]} == {
        backends.get(name).release() for name in ("onnxruntime", "openvino")
    }
    assert worker.check(tolerance=0.5) == worker.check(by_keyword()) == engine["id"]


def test_installing_it_rebuilds_nothing_until_an_operator_asks(tuned):
    worker = tuned(backends="auto")
    engine = worker.check()
    worker.send(300)
    assert "openvino" in worker.status()["hardware"] and engine != "original" and not worker.jobs
    worker.order(operations.rebuild)
    assert worker.build()["engine"]["backend"] == "onnxruntime"


def test_a_call_that_saturates_it_goes_to_the_original(rig):
    worker = rig("Loudness", backends="openvino", precisions="int8", gate={"min_neighbours": 0.8})
    assert worker.tune(400)["engine"]["label"] == "openvino-int8-balanced"
    assert [worker.check(tolerance=0.05) for _ in range(50)].count("original") <= 10
    assert worker.check(((torch.zeros(1, 32, 16),), {})) == "original"


def test_a_tiny_constant_is_kept(tmp_path):
    nodes = [node("Add", "x tiny", "sum"), node("Log", "sum", "log"), node("MatMul", "log w", "y")]
    io, constants = (FLOAT, ["n", 64]), {"tiny": np.float32(1e-9), "w": toys.weights(0, 64, 64)}
    model = toys.save(tmp_path / "m.onnx", nodes, {"x": io}, {"y": io}, constants)
    (found,) = loaded(built(model, "int8-weights")[1]).run([np.zeros((1, 64), np.float32)])
    np.testing.assert_allclose(found[0], np.log(1e-9) * constants["w"].sum(0), atol=1.5)


def test_bf16_on_a_cpu_without_it_is_skipped_with_the_reason(rig, monkeypatch):
    monkeypatch.setattr(library, "has_bf16", lambda: False)
    worker = rig("Smooth", backends="openvino", precisions="bf16")
    worker.send()
    assert "AVX-512 BF16" in candidates(worker.build())["openvino-bf16"]["reason"]


def test_without_it_the_others_serve_and_naming_it_says_what_to_install(rig, monkeypatch):
    def version(name, real=metadata.version):
        return real("no-such-package" if name == "openvino" else name)

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(library, "release", library.release.__wrapped__)
    assert [backend.name for backend in backends.usable("cpu")] == ["onnxruntime"]
    assert all(finding.level == "warning" for finding in doctor.check())
    (refusal,) = rig("Smooth", backends="openvino").status()["refusals"]
    assert refusal["kind"] == "backend" and ".[openvino]" in refusal["remedy"]


def test_the_doctor_names_its_release():
    (finding,) = doctor.check()
    assert finding.level == "ok" and sys.modules["openvino"].__version__[:6] in finding.found
