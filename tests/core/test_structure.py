"""Nested arguments, and the package's own layering."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import servetune
from servetune.model import structure

tensors = st.integers(0, 3).map(lambda rank: torch.zeros((1,) * rank))
arrays = st.sampled_from(["f4", "f8", "i8", "u1", "?"]).map(lambda kind: np.ones((2, 1), kind))
nests = st.recursive(
    tensors
    | arrays
    | st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.sampled_from([0.5, "mean"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["a", "b", "a.0", 0]), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(nests)
def test_a_value_comes_back_from_its_stored_structure_and_its_tensors(value):
    found = []
    node = structure.flatten(value, found)
    stored = json.loads(json.dumps(structure.describe(node)))
    rebuilt = structure.build(structure.revive(stored, torch.device("cpu")), iter(found))
    assert repr(rebuilt) == repr(value)
    assert len(set(structure.output_names(node))) == len(found)


@pytest.mark.filterwarnings("error")
def test_an_array_that_torch_cannot_share_is_copied():
    for array in (np.frombuffer(b"abc", np.uint8), np.arange(3)[::-1]):
        node = structure.flatten(array, found := [])
        assert structure.build(node, iter(found)).tolist() == array.tolist()


def test_arrays_that_torch_would_misread_are_opaque():
    masked, swapped = np.ma.array([1.0], mask=True), np.ones(1, np.dtype("f4").newbyteorder())
    for array in (masked, swapped, np.array(["a"]), np.array([None]), np.ones(1, np.uint64)):
        assert structure.opaque(structure.flatten(array, []))


def test_equal_numbers_of_different_types_are_different_signatures():
    assert len({structure.flatten(value, []) for value in (1, 1.0, True)}) == 3
    assert structure.flatten(np.ones(1, "f4"), []) != structure.flatten(torch.ones(1), [])


def imported_by(part):
    for file in (Path(servetune.__file__).parent / part).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{name.name}" for name in node.names)
            elif isinstance(node, ast.Import):
                yield from (name.name for name in node.names)


def test_serving_and_tuning_never_import_each_other():
    for one, other in (("serving", "tuning"), ("tuning", "serving")):
        assert not [name for name in imported_by(one) if name.startswith(f"servetune.{other}")]


def test_status_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "servetune", "status"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "has no models" in " ".join(done.stdout.split()) and "pydantic" in modules
    assert not modules & {"torch", "onnx", "onnxruntime"}
