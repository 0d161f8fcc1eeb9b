import json
import tarfile

import pytest
import yaml

from servetune.errors import ServeTuneError
from servetune.hosts.sagemaker.archives import SETTINGS
from servetune.hosts.torchserve.archive_forms import MANIFEST
from servetune.hosts.torchserve.archives import wrap_archive

USUAL = {"code/inference.py": b"script", "model.safetensors": b"weights", "a/b/c": b"deep"}
LAYOUTS = [
    (USUAL, ""),
    ({"model.pt": b"weights"}, ""),
    ({"code/inference.py": b"script"}, "code/"),
    ({"export/model.pth": b"weights"}, "export/"),
]


def packed(tmp_path, files, first="."):
    """As `tar czf` makes it of `.`, or with no `first` of `*`."""
    for name, content in files.items():
        (tmp_path / "plain" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "plain" / name).write_bytes(content)
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "plain", first)
    return tmp_path / "model.tar.gz"


def unpacked(path):
    if path.is_file():
        with tarfile.open(path) as tar:
            tar.extractall(path := path.with_suffix(".unpacked"), filter="data")
    return {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}


@pytest.mark.parametrize("target", ["tuned.tar.gz", "tuned"])
@pytest.mark.parametrize("first", [".", ""])
@pytest.mark.parametrize(("files", "top"), LAYOUTS)
def test_every_file_stays_in_its_place_however_often_it_is_wrapped(
    tmp_path, files, top, first, target
):
    wrap_archive(packed(tmp_path, files, first), tmp_path / target, {"min_samples": 7})
    wrap_archive(tmp_path / target, tmp_path / "again.tar.gz", {"gate.min_cosine": 0.5})

    after = unpacked(tmp_path / "again.tar.gz")
    assert after.keys() == unpacked(tmp_path / target).keys()
    assert {k: v for k, v in after.items() if not k.startswith(f"{top}MAR-INF/")} == files
    section = {"min_samples": 7, "gate": {"min_cosine": 0.5}}
    assert yaml.safe_load(after[top + SETTINGS]) == {"servetune": section}
    # With a model config, TorchServe would ignore the endpoint's timeouts.
    assert "configFile" not in json.loads(after[top + MANIFEST])["model"]


@pytest.mark.parametrize(
    ("required", "notes"), [(b"# servetune\nscipy\n", 1), (b"./code/servetune-0.1.0.whl\n", 0)]
)
def test_a_note_says_that_servetune_must_be_installed(tmp_path, required, notes):
    source = packed(tmp_path, USUAL | {"code/requirements.txt": required})
    assert len(wrap_archive(source, tmp_path / "tuned.tar.gz")) == notes


@pytest.mark.parametrize(
    ("files", "target", "settings", "words"),
    [
        (USUAL, "out.mar", {}, "loads no .mar"),
        (USUAL, "out.tar.gz", {"handler": "serve.py"}, "SAGEMAKER_PROGRAM"),
        (USUAL, "out.tar.gz", {"min_sample": 5}, "--set.*min_samples"),
        (USUAL | {"c.yaml": b"servetune: {}"}, "out.tar.gz", {}, "c.yaml, line 1.*--set"),
        ({"model.safetensors": b""}, "out.tar.gz", {}, "script in code/"),
    ],
)
def test_what_would_not_work_is_refused(tmp_path, files, target, settings, words):
    with pytest.raises(ServeTuneError, match=words):
        wrap_archive(packed(tmp_path, files), tmp_path / target, settings)
    assert not (tmp_path / target).exists()


def test_a_link_may_reach_any_folder_of_the_archive_but_none_outside(tmp_path):
    (tmp_path / "plain/code").mkdir(parents=True)
    (tmp_path / "plain/code/near").symlink_to("../a/b/c")
    wrap_archive(packed(tmp_path, USUAL, ""), tmp_path / "tuned")
    assert unpacked(tmp_path / "tuned")["code/near"] == b"deep"
    (tmp_path / "plain/code/far").symlink_to("../../model.tar.gz")
    with pytest.raises(ServeTuneError, match="leads out"):
        wrap_archive(packed(tmp_path, USUAL, ""), tmp_path / "tuned")
