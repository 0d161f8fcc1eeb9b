"""The ready-made handlers in a real TorchServe, each with batches of four."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from control.seeded import bert_config, save_classifier, save_tokenizer
from servetune.hosts.torchserve.archives import make_archive, ready_made_handler
from servetune.hosts.torchserve.server import TorchServe
from servetune.versions import zip_equal

pytestmark = pytest.mark.server

TEXTS = ["a", "the cat", "a dog is not a cat at all", "x y z " * 4]
JSON = {"Content-Type": "application/json"}
TWO_HEADS = """
import torch

class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 3)

    def forward(self, ids, scale=None):
        rows = self.table(ids).sum(1)
        rows = rows if scale is None else rows * scale
        return {"rows": rows, "batch": torch.full((len(ids),), len(ids))}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("handlers")


@pytest.fixture(scope="module")
def table():
    return torch.randn(10, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def server(folder, table):
    save_classifier(folder / "text_classification")
    transformers.BertModel(bert_config()).save_pretrained(folder / "text_embeddings")
    save_tokenizer(folder / "text_embeddings")
    resnet = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=6
    )
    images = folder / "image_classification"
    transformers.ResNetForImageClassification(resnet).save_pretrained(images)
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    (images / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "raw_tensors").mkdir()
    (folder / "two_heads.py").write_text(TWO_HEADS)
    torch.save({"table.weight": table}, folder / "two_heads.pth")

    options = {
        "text_classification": {},
        "text_embeddings": {"padding": "max_length", "max_length": 24},
        "image_classification": {"top_k": 3},
        "raw_tensors": {"dtype": {"input": "int64", "ids": "int64"}},
    }
    eager = {"model_file": folder / "two_heads.py", "serialized_file": folder / "two_heads.pth"}
    for name, handler in options.items():
        # A batch leaves only once it is full, so four requests at once always share one.
        config = {"batchSize": 4, "maxBatchDelay": 60_000, "handler": handler}
        make_archive(
            folder / "store" / f"{name}.mar",
            name,
            ready_made_handler(name),
            [folder / name],
            config,
            **(eager if name == "raw_tensors" else {}),
        )
    models = {name: f"{name}.mar" for name in options}
    env = {"OMP_NUM_THREADS": "1"}
    with TorchServe(folder / "store", models, workdir=folder / "server", env=env) as running:
        yield running


def batch(server, model, bodies, headers=(None,) * 4):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(server.predict, [model] * 4, bodies, headers))


def image_file(seed, size=(48, 40), mode="RGB", form="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 255 - 50 * seed, (*size, 3), np.uint8)
    stream = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(stream, form)
    return stream.getvalue()


def assert_only_second_refused(replies, words):
    assert [reply.status for reply in replies] == [200, 400, 200, 200]
    assert words in replies[1].json()["message"]


def test_classification_of_1_8_and_3_rows_equals_the_pipeline(server, folder):
    pipeline = transformers.pipeline(
        "text-classification", str(folder / "text_classification"), device="cpu", truncation=True
    )
    long = "cat " * 500
    requests = [[TEXTS[0]], TEXTS * 2, TEXTS[:0:-1], [long]]
    replies = batch(
        server, "text_classification", [requests[0], requests[1], {"text": requests[2]}, long]
    )
    answers = [reply.json() for reply in replies[:3]] + [[replies[3].json()]]
    for texts, got in zip_equal(requests, answers):
        wanted = pipeline(texts)
        assert [row["label"] for row in got] == [row["label"] for row in wanted]
        assert [row["score"] for row in got] == pytest.approx(
            [row["score"] for row in wanted], abs=1e-3
        )


def test_embeddings_of_1_8_and_3_rows_do_not_depend_on_padding(server, folder):
    model = transformers.AutoModel.from_pretrained(folder / "text_embeddings").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "text_embeddings")

    def alone(text):
        inputs = tokenizer(text, return_tensors="pt", truncation=True, max_length=24)
        mean = model(**inputs).last_hidden_state[0].mean(0).detach()
        return mean / mean.norm()

    requests = [[TEXTS[0]], TEXTS * 2, TEXTS[:0:-1], ["cat " * 99]]
    for texts, reply in zip_equal(requests, batch(server, "text_embeddings", requests)):
        wanted = torch.stack([alone(text) for text in texts])
        torch.testing.assert_close(torch.tensor(reply.json()), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", ["text_classification", "text_embeddings"])
@pytest.mark.parametrize(
    ("body", "headers", "words"),
    [
        (b"\xff\xfe\xfd", None, "UTF-8"),
        (b'"\\ud800"', JSON, "Unicode"),
        (b'{"text": ', JSON, "not valid JSON"),
        (b"", None, "missing or empty"),
        ({"sentence": "a"}, None, "missing or empty"),
        (["a", 7], None, "missing or empty"),
        ([], None, "0 texts"),
        (["a"] * 257, None, "257 texts"),
    ],
)
def test_a_malformed_text_gets_its_own_400(server, model, body, headers, words):
    replies = batch(server, model, ["é猫", body, b"a cat", "a cat"], [None, headers, None, None])
    assert_only_second_refused(replies, words)
    assert replies[2].body == replies[3].body != replies[0].body


def test_images_of_any_size_and_mode_equal_the_pipeline(server, folder):
    pipeline = transformers.pipeline(
        "image-classification", str(folder / "image_classification"), device="cpu"
    )
    files = [
        image_file(0),
        image_file(1, (90, 33), form="JPEG"),
        image_file(2, mode="L"),
        image_file(3, mode="RGBA"),
    ]
    for file, reply in zip_equal(files, batch(server, "image_classification", files)):
        wanted = pipeline(Image.open(io.BytesIO(file)), top_k=3)
        assert {row["label"]: row["score"] for row in reply.json()} == pytest.approx(
            {row["label"]: row["score"] for row in wanted}, abs=1e-3
        )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"no image", "damaged"),
        (image_file(0)[:200], "damaged"),
        ("text", "no image"),
        (image_file(0, (1, 300)), "300x1"),
    ],
    ids=["other bytes", "truncated", "text", "thin strip"],
)
def test_a_malformed_image_gets_its_own_400(server, body, words):
    good = image_file(0)
    replies = batch(server, "image_classification", [good, body, good, good])
    assert_only_second_refused(replies, words)


def test_tensors_of_1_8_and_3_rows_share_a_call_and_get_their_own_rows(server, table):
    generator = torch.Generator().manual_seed(1)
    ids = [torch.randint(10, (rows, 2), generator=generator) for rows in (1, 8, 3)]
    bodies = [ids[0].tolist(), ids[1].tolist(), safetensors.torch.save({"input": ids[2]})]
    replies = batch(server, "raw_tensors", [*bodies, {"ids": [[4]], "scale": [[2]]}])

    for given, reply in zip(ids[:2], replies):
        torch.testing.assert_close(torch.tensor(reply.json()["rows"]), table[given].sum(1))
        assert reply.json()["batch"] == [12] * len(given)
    binary = safetensors.torch.load(replies[2].body)
    torch.testing.assert_close(binary["output.rows"], table[ids[2]].sum(1))
    torch.testing.assert_close(torch.tensor(replies[3].json()["rows"]), 2 * table[[4]])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"\xff", "no tensors"),
        ([[1], [2, 3]], "no tensors"),
        (b"\x10\0\0\0\0\0\0\0{", "no tensors"),
        (5, "first axis"),
        ({"ids": [[1], [2]], "scale": [[1]]}, "same number of rows"),
        ({"ids": [[1]], "size": [[1]]}, "size"),
        pytest.param(
            [[99]],
            "out of range",
            marks=pytest.mark.skipif(
                torch.cuda.is_available(), reason="a bad index ends a CUDA context"
            ),
        ),
    ],
)
def test_malformed_tensors_get_their_own_400(server, table, body, words):
    replies = batch(server, "raw_tensors", [[[1]], body, [[2]], [[3]]])
    assert_only_second_refused(replies, words)
    torch.testing.assert_close(torch.tensor(replies[3].json()["rows"]), table[[3]])
