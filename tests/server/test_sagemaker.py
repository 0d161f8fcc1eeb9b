"""Wrapped archives under SageMaker's own handler and properties, in a real TorchServe.

The toolkit's launcher is not run: it writes to /etc and listens on every interface.
"""

import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from ts.model_server import load_properties

from benchmarks.matrix.handlers import network
from servetune.control.bake import bake
from servetune.control.status import model_status
from servetune.hosts.torchserve.archives import wrap_archive
from servetune.hosts.torchserve.handler import HEADER
from servetune.hosts.torchserve.server import TorchServe
from support.clients import Clients

pytestmark = pytest.mark.server
SETTINGS = {"precisions": "fp32", "backends": "onnxruntime", "min_speedup": 0, "min_samples": 150}

# It leaves eval() to predict_fn, though the model has dropout.
SCRIPT = """
import json, os, torch
from network import Network

def model_fn(model_dir, context):
    assert os.path.samefile(os.path.dirname(__file__), model_dir + "/code") or "plain" in model_dir
    network = Network()
    network.load_state_dict(torch.load(model_dir + "/weights.pth"))
    return {"parts": [torch.nn.Sequential(torch.nn.Dropout(), network)], "scale": 1}

def input_fn(body, content_type, context):
    return torch.tensor(json.loads(body))

def predict_fn(rows, model):
    with torch.no_grad():
        return model["parts"][0].to("cpu").eval()(rows) * model["scale"]
"""
# An archive of code alone, for which TorchServe takes code/ as the model's folder.
TRANSFORM = """
import json, os, torch
from network import Network

def model_fn(model_dir):
    global NETWORK
    assert "network.py" in os.listdir(model_dir)
    torch.manual_seed(0)
    NETWORK = Network().eval()

def transform_fn(_, body, content_type, accept, context):
    with torch.no_grad():
        return json.dumps(NETWORK(torch.tensor(json.loads(body))).tolist()), accept
"""
SERVICE = """
from sagemaker_pytorch_serving_container import handler_service

class Own(handler_service.HandlerService):
    def handle(self, data, context):
        context.set_response_header(0, "X-Service", "own")
        return super().handle(data, context)
"""


@pytest.fixture
def original():
    torch.manual_seed(0)
    return network.Network().requires_grad_(False)


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return str(folder)


def deployed(plain, folder):
    """Pack and wrap the folder `plain`, and unpack that as SageMaker does."""
    with tarfile.open(plain.with_suffix(".tar.gz"), "w:gz") as tar:
        for path in plain.iterdir():
            tar.add(path, path.name)
    wrap_archive(plain.with_suffix(".tar.gz"), plain.with_suffix(".tuned.tar.gz"), SETTINGS)
    return unpack(plain.with_suffix(".tuned.tar.gz"), folder)


def with_code(folder, name, script):
    (folder / "code").mkdir(parents=True)
    (folder / "code" / name).write_text(script)
    (folder / "code/network.py").write_bytes(Path(network.__file__).read_bytes())
    return folder


def toolkit(folder, monkeypatch, kind, service=None, **env):
    """The server that the launcher would start, but on loopback and with its files in `folder`."""
    package = Path(find_spec("sagemaker_pytorch_serving_container").origin).parent
    properties = load_properties(package / f"etc/{kind}-ts.properties")
    properties["default_service_handler"] = f"{service or package / 'handler_service.py'}:handle"
    properties.pop("model_store", None)
    if kind == "default":  # the launcher's --models
        properties["load_models"] = f"model={folder / 'ml/model'}"
    (folder / "store").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder / "ml/model/code"), prepend=":")
    env |= {"SAGEMAKER_BASE_DIR": str(folder / "ml"), "SERVETUNE_HOME": str(folder / "home")}
    return TorchServe(folder / "store", workdir=folder, env=env, properties=properties)


def asking(server, path, original, engines):
    def ask(draw):
        rows = [[draw.gauss(0, 1) for _ in range(16)] for _ in range(draw.randint(1, 4))]
        reply = server.post(path, rows)
        assert reply.status == 200, reply.text
        assert reply.headers["content-type"] == "application/json"
        assert torch.allclose(torch.tensor(reply.json()), original(torch.tensor(rows)), atol=1e-3)
        engines.append(reply.headers[HEADER])

    return ask


def through_a_swap(server, model, path, original):
    """Returns the engine, once it has answered a run of requests."""
    engines = []
    with Clients(asking(server, path, original, engines), model, server.workdir / "home") as load:
        engine = load.until(lambda status: status["engine"] and not status["builder"])["engine"]
        status = load.until(lambda _: engines[-50:].count(engine["id"]) >= 45)
    assert engines[0] == "original" and len(status["builds"]) == 1
    return engine["id"]


def test_an_endpoint_is_tuned_under_load_and_baked(tmp_path, monkeypatch, original):
    plain = with_code(tmp_path / "plain", "serve.py", SCRIPT)
    torch.save(original.state_dict(), plain / "weights.pth")
    deployed(plain, tmp_path / "ml/model")
    with toolkit(tmp_path, monkeypatch, "default", SAGEMAKER_PROGRAM="serve.py") as server:
        server.wait_ready("model")
        engine = through_a_swap(server, "model", "/invocations", original)

        server.register("plain", str(plain))
        for body, headers in ([[1.0] * 16], {"accept": "image/png"}), ([[1.0] * 15], {}):
            ours, theirs = (server.predict(name, body, headers) for name in ("model", "plain"))
            assert ours.status == theirs.status != 200
            assert ours.text.splitlines()[0] == theirs.text.splitlines()[0]

        bake("model", tmp_path / "baked.tar.gz", home=tmp_path / "home")
        server.register("baked", unpack(tmp_path / "baked.tar.gz", tmp_path / "plain-baked"))
        engines = []
        ask = asking(server, "/predictions/baked", original, engines)
        with Clients(ask, "baked", tmp_path / "home") as load:
            assert load.until(lambda _: engine in engines)["builds"] == []
        assert server.stop() == []


def test_many_models_are_tuned_under_an_images_own_service(tmp_path, monkeypatch, original):
    """One has only the toolkit's default functions, which call .to() and .eval() each time."""
    (tmp_path / "scripted").mkdir()
    scripted = torch.jit.script(torch.nn.Sequential(torch.nn.Dropout(), original))
    scripted.save(tmp_path / "scripted/net.pt")
    with_code(tmp_path / "coded", "inference.py", TRANSFORM)
    service = tmp_path / "image/own_service.py"
    service.parent.mkdir()
    service.write_text(SERVICE)

    with toolkit(tmp_path, monkeypatch, "mme", service, SAGEMAKER_MULTI_MODEL="true") as server:
        for name in ("scripted", "coded"):
            server.register(name, deployed(tmp_path / name, tmp_path / f"ml/models/{name}/model"))
            through_a_swap(server, name, f"/models/{name}/invoke", original)
            assert server.predict(name, [[1.0] * 16]).headers["X-Service"] == "own"

        bake("coded", tmp_path / "baked.tar.gz", home=tmp_path / "home")
        engine = model_status("coded", tmp_path / "home")["engine"]["id"]
        baked = Path(unpack(tmp_path / "baked.tar.gz", tmp_path / "baked"))
        assert [path.name for path in baked.iterdir()] == ["code"]
        assert engine in next(baked.glob("code/servetune-baked/*/current.json")).read_text()
