import errno
import io
import json
import random
import shutil
import stat
import tarfile
import tracemalloc
import zipfile

import pytest
import yaml

from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archive_forms import MANIFEST, Member, read_archive, write_archive
from servetune.hosts.torchserve.archives import (
    ENTRY,
    make_archive,
    ready_made_handler,
    wrap_archive,
)

FORMS = ["model.mar", "model.tar.gz", "model"]
WEIGHTS = random.Random(0).randbytes(20_000)


def contents(path):
    with read_archive(path) as members:
        return {name: member.read() for name, member in members.items()}


def plain_files(**model):
    manifest = {"runtime": "python", "model": {"modelName": "m", "handler": "mine.py", **model}}
    return {MANIFEST: json.dumps(manifest).encode(), "mine.py": b"", "sub/weights": WEIGHTS}


def write(path, files):
    write_archive(path, {name: Member.of(content) for name, content in files.items()})
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """One model in each form, from the real archiver."""
    folder = tmp_path_factory.mktemp("made")
    (folder / "mine.py").write_text("def handle(data, context): return data\n")
    (folder / "weights, [v1].bin").write_bytes(WEIGHTS)
    config = {"batchSize": 4, "servetune": {"min_samples": 7}}
    for form in FORMS:
        make_archive(folder / form, "m", folder / "mine.py", [folder / "weights, [v1].bin"], config)
    return folder


@pytest.mark.parametrize("target", FORMS)
@pytest.mark.parametrize("source", FORMS)
def test_any_form_is_wrapped_into_any_form(made, tmp_path, source, target):
    before = contents(made / source)
    assert wrap_archive(made / source, tmp_path / target, {"gate.min_cosine": 0.5}) == []

    after = contents(tmp_path / target)
    assert contents(made / source) == before
    assert yaml.safe_load(after.pop("model-config.yaml")) == {
        "batchSize": 4,
        "servetune": {"min_samples": 7, "handler": "mine.py", "gate": {"min_cosine": 0.5}},
    }
    manifest = json.loads(before[MANIFEST])
    manifest["model"]["handler"] = ENTRY
    assert json.loads(after.pop(MANIFEST)) == manifest
    assert after == {
        ENTRY: ready_made_handler(ENTRY).read_bytes(),
        "mine.py": before["mine.py"],
        "weights, [v1].bin": WEIGHTS,
    }
    assert [path.name for path in tmp_path.iterdir()] == [target]


@pytest.mark.parametrize("form", FORMS)
def test_wrapping_twice_is_harmless_and_an_old_output_is_replaced(made, tmp_path, form):
    wrap_archive(made / form, tmp_path / "once.mar", {})
    write(tmp_path / form, {**plain_files(), "stale": b""})
    wrap_archive(tmp_path / "once.mar", tmp_path / form, {})
    assert contents(tmp_path / form) == contents(tmp_path / "once.mar")


def test_a_config_that_the_manifest_does_not_name_stays_unused(tmp_path):
    files = {**plain_files(handler="image_classifier"), "model-config.yaml": b"batchSize: 9"}
    notes = wrap_archive(write(tmp_path / "in.mar", files), tmp_path / "out.mar", {})

    after = contents(tmp_path / "out.mar")
    config = json.loads(after[MANIFEST])["model"]["configFile"]
    assert yaml.safe_load(after[config]) == {"servetune": {"handler": "image_classifier"}}
    assert after["model-config.yaml"] == b"batchSize: 9"
    assert "responseTimeout" in notes[0]


def test_a_config_keeps_its_own_name(tmp_path):
    files = {**plain_files(configFile="my.yml"), "my.yml": b"\xef\xbb\xbfbatchSize: 9\r\n"}
    wrap_archive(write(tmp_path / "in.mar", files), tmp_path / "out.mar", {})
    after = contents(tmp_path / "out.mar")
    assert after["my.yml"] == b"batchSize: 9\nservetune:\n  handler: mine.py\n"


@pytest.mark.parametrize(
    ("files", "overrides", "words"),
    [
        (plain_files(), {"min_sample": 5}, "Did you mean min_samples"),
        (plain_files(), {"gate.min_cosine": 7}, "gate.min_cosine is 7"),
        (plain_files(), {"handler": "other.py"}, "not in the archive.*mine.py"),
        (plain_files(handler=ENTRY), {}, "--set handler="),
        (plain_files(configFile="gone.yaml"), {}, "'gone.yaml'"),
        ({**plain_files(configFile="c"), "c": b"servetune: yes"}, {}, "should hold settings"),
        ({"mine.py": b""}, {}, "no model archive"),
        ({MANIFEST: b"{"}, {}, "not JSON"),
        ({MANIFEST: b"[]"}, {}, "no model.handler"),
        ({MANIFEST: b'{"runtime": "LSP", "model": {"handler": "h"}}'}, {}, "only Python"),
    ],
)
def test_faults_are_named_before_anything_is_written(tmp_path, files, overrides, words):
    with pytest.raises(ServeTuneError, match=words):
        wrap_archive(write(tmp_path / "in.mar", files), tmp_path / "new" / "out.mar", overrides)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("damage", ["empty", "cut", "flipped"])
def test_a_damaged_archive_is_refused_and_the_old_output_stays(tmp_path, form, damage):
    source = write(tmp_path / form, plain_files())
    raw = bytearray(source.read_bytes())
    raw[len(raw) // 2] ^= 0xFF
    source.write_bytes({"empty": b"", "cut": raw[: len(raw) // 2], "flipped": raw}[damage])
    (tmp_path / "out.mar").write_bytes(b"old")

    with pytest.raises(ServeTuneError, match="damaged"):
        wrap_archive(source, tmp_path / "out.mar", {})
    assert (tmp_path / "out.mar").read_bytes() == b"old"
    assert len(list(tmp_path.iterdir())) == 2


def with_extra(tmp_path, form, name, link=None):
    """A sound archive, plus one file or symbolic link."""
    path = tmp_path / form
    if form == "model":
        (write(path, plain_files()) / name).symlink_to(link)
    elif form == "model.mar":
        with zipfile.ZipFile(write(path, plain_files()), "a") as archive:
            info = zipfile.ZipInfo(name)
            info.external_attr = (stat.S_IFLNK if link else stat.S_IFREG) << 16
            archive.writestr(info, link or "")
    else:
        with tarfile.open(path, "w:gz") as tar:
            tar.add(write(tmp_path / "files", plain_files()), "model")
            info = tarfile.TarInfo(f"model/{name}")
            if link:
                info.type, info.linkname = tarfile.SYMTYPE, link
            tar.addfile(info, io.BytesIO())
    return path


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("name", ["../beside", "sub/../../beside", "..\\beside", "{tmp}/beside"])
def test_a_path_that_leaves_the_folder_is_refused(tmp_path, form, name):
    source = with_extra(tmp_path, form, name.format(tmp=tmp_path))
    with pytest.raises(ServeTuneError, match="leads out"):
        wrap_archive(source, tmp_path / "out", {})
    assert not (tmp_path / "beside").exists()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("link", ["../beside", "{tmp}/beside"])
def test_a_link_that_leaves_the_folder_is_refused(tmp_path, form, link):
    (tmp_path / "beside").write_text("private")
    source = with_extra(tmp_path, form, "link", link.format(tmp=tmp_path))
    with pytest.raises(ServeTuneError, match="'link' leads out"):
        wrap_archive(source, tmp_path / "out.mar", {})


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_link_inside_the_folder_becomes_a_copy(tmp_path, form):
    wrap_archive(with_extra(tmp_path, form, "link", "sub/weights"), tmp_path / "out.tgz", {})
    assert contents(tmp_path / "out.tgz")["link"] == WEIGHTS


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("link", ["link", "nothing", "."])
def test_a_link_to_no_file_is_refused(tmp_path, form, link):
    with pytest.raises(ServeTuneError, match="neither a readable file"):
        wrap_archive(with_extra(tmp_path, form, "link", link), tmp_path / "out.mar", {})


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("model.mar", "model.mar", "is the input"),
        ("model.mar", "alias.mar", "is the input"),
        ("model", "model/tuned.mar", "lies inside"),
        ("model.mar", ".", "holds the input"),
        ("model.mar", "store", "not replaced"),
        ("model.mar", "store/notes", "is a file"),
        ("model.mar", "out.zip", "End it in .mar"),
        ("missing.mar", "out.mar", "does not exist"),
    ],
)
def test_nothing_but_an_archive_is_overwritten(tmp_path, source, target, words):
    write(tmp_path / "model", plain_files())
    (tmp_path / "alias.mar").symlink_to(write(tmp_path / "model.mar", plain_files()))
    write(tmp_path / "store", {"notes": b"keep"})
    before = contents(tmp_path)
    with pytest.raises(ServeTuneError, match=words):
        wrap_archive(tmp_path / source, tmp_path / target, {})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("form", ["model.mar", "model"])
def test_a_full_disk_leaves_the_old_output(made, tmp_path, monkeypatch, form):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(tmp_path / form, plain_files())
    monkeypatch.setattr(shutil, "copyfileobj", full)
    with pytest.raises(ServeTuneError, match="No space left"):
        wrap_archive(made / form, tmp_path / form, {})
    assert contents(tmp_path / form) == plain_files()
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("form", FORMS)
def test_large_files_are_streamed(tmp_path, form):
    source = write(tmp_path / form, {**plain_files(), "large": bytes(40 * 2**20)})
    tracemalloc.start()
    try:
        wrap_archive(source, tmp_path / "out" / form, {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * 2**20


def test_the_archiver_spares_a_temporary_folder_of_the_models_name(made, tmp_path, monkeypatch):
    write(tmp_path / "m", {"notes": b"keep"})
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    make_archive(tmp_path / "out.mar", "m", "mine:handle", [made / "mine.py"], version="2.0")
    assert (tmp_path / "m" / "notes").exists()
    model = json.loads(contents(tmp_path / "out.mar")[MANIFEST])["model"]
    assert model == {"modelName": "m", "handler": "mine:handle", "modelVersion": "2.0"}


def test_the_archivers_complaint_is_passed_on(tmp_path):
    with pytest.raises(ServeTuneError, match="allowed regular expression"):
        make_archive(tmp_path / "out.mar", "no spaces", "base_handler", [])
    assert not list(tmp_path.iterdir())
