"""Three ways to send a request to TorchServe."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from http.client import HTTPMessage
from typing import Any

from servetune.hosts.torchserve.server import Reply, TorchServe

Transport = Callable[[TorchServe, str, Any], Reply]


def rest(server: TorchServe, model: str, body: Any) -> Reply:
    return server.predict(model, body)


def kserve(server: TorchServe, model: str, body: Any) -> Reply:
    """The server must have `service_envelope=kservev2`."""
    tensor = {"name": "x", "shape": [len(body)], "datatype": "FP32", "data": body}
    request = {"id": "one", "inputs": [tensor]}
    return server.post(f"/v2/models/{model}/infer", request)


def grpc(server: TorchServe, model: str, body: Any) -> Reply:
    """TorchServe ships no stubs, and its two messages are small enough to write out."""
    import grpc
    from google.protobuf.wrappers_pb2 import BytesValue

    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2]) + BytesValue(value=content).SerializeToString()[1:]

    entry = field(1, b"body") + field(2, json.dumps(body).encode())
    token = [("authorization", f"Bearer {server.keys['inference']}")]
    started = time.perf_counter()
    with grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc_inference']}") as channel:
        call = channel.unary_unary(
            "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
        )
        try:
            reply = call(field(1, model.encode()) + field(3, entry), metadata=token)
            status, answer = 200, BytesValue.FromString(reply).value
        except grpc.RpcError as error:
            status, answer = 500, str(error).encode()
    return Reply(status, HTTPMessage(), answer, time.perf_counter() - started)
