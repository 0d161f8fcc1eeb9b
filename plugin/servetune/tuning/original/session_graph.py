"""The graph of a handler's own ONNX Runtime session, in the form that an export has."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import editing
from servetune.errors import ServeTuneError, Untunable
from servetune.model.sessions import SessionModule
from servetune.versions import zip_equal


def write_graph(
    module: SessionModule, inputs: Sequence[str], outputs: Sequence[str], opset: int, path: Path
) -> None:
    """With these names: of the inputs in alphabetical order, and of the outputs in their own."""
    if path.suffix != ".onnx":
        raise Untunable("An ONNX model has no program.", "Choose another backend.", "export")
    if module.file is None:
        path.write_bytes(module.session._model_bytes)
    try:
        model = graph.load_model(module.file or path)
        graph.raise_opset(model, opset)
    except ServeTuneError as error:
        raise Untunable(str(error), "", "export") from error
    model.ir_version = max(model.ir_version, 9)  # before 4, each weight had to be an input too
    with editing(model, "session") as editor:
        given = [value for value in editor.graph.inputs if not value.is_initializer()]
        given.sort(key=lambda value: value.name)
        editor.graph.inputs[:] = given
        for value, name in zip_equal([*given, *editor.graph.outputs], [*inputs, *outputs]):
            value.name = name
    graph.save_model(model, path)
