"""Code in an archive's folders and zipped files is part of what an engine was built for."""

import shutil
import zipfile

import pytest

from servetune.control import operations
from servetune.control.bake import bake
from servetune.hosts.torchserve.archives import make_archive
from servetune.store.baked import FOLDER
from support.released import as_released


def write(folder, files):
    for name, text in files.items():
        outer, zipped, member = name.partition(".zip/")
        path = folder / (f"{outer}.zip" if zipped else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if zipped:
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr(member, text)
        else:
            path.write_text(text)


@pytest.fixture
def start(rig):
    """Starts a worker whose archive has these files too."""

    def make(files, baked=None, **options):
        from support import rig as rigs

        def tuner(host, *others, real=rigs.Tuner):
            write(host.folder, files)
            return real(host, *others)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rigs, "Tuner", tuner)
            worker = rig("Text", files=baked, **options)
        worker.send(3)
        return worker

    return make


def code(number):
    return {"helpers/scale.py": f"GAIN = {number}"}


@pytest.mark.parametrize("name", ["pkg/deep/ops.py", "extra.zip/pkg/ops.py", "ops.abi3.so"])
def test_changed_code_is_another_target(start, name):
    first, again, changed = (start({name: text}).tuner.target for text in ("a", "a", "b"))
    assert first.id == again.id != changed.id and first.fingerprint != changed.fingerprint


def test_other_files_leave_the_id(start):
    worker = start(
        {
            "venv/lib/six.py": "",
            "six/__init__.py": "",
            "bin/tool.py": "",
            "six-1.0.dist-info/RECORD": "six/__init__.py,,\n../../bin/tool.py,,\n",
            "__pycache__/rig_handler.cpython-311.pyc": "",
            ".cache/generated.py": "",
            "words.zip/vocabulary.txt": "",
            "broken.zip": "no zip",
        }
    )
    assert worker.tuner.target.id == start({}).tuner.target.id


def test_only_the_first_code_to_come_inherits_the_stored_engine(tuned, start):
    worker = tuned()
    engine = worker.check()
    as_released(worker)
    answers = [start(code(number)).check() for number in (1, 2, 1)]
    assert answers == [engine, "original", engine] and engine != "original"


def test_a_ban_is_inherited_too(tuned, start):
    worker = tuned()
    worker.order(operations.rollback)
    as_released(worker)
    heir = start(code(1))
    assert heir.check() == "original" and heir.store.current().bans


@pytest.fixture
def baking(tmp_path):
    def make(worker):
        for name in ("served", "baked"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)
        make_archive(tmp_path / "served", "m", worker.handler_file, [])
        bake("m", tmp_path / "baked", tmp_path / "served", worker.home)
        return tmp_path / "baked" / FOLDER

    return make


def test_a_baked_engine_is_inherited_once_and_needs_no_store(tuned, start, baking, tmp_path):
    worker = tuned()
    baked = baking(worker)
    as_released(worker, baked)
    assert start(code(1), baked, home=tmp_path / "empty").check() != "original"
    assert start(code(2), baked, home=tmp_path / "empty").check() == "original"
    (tmp_path / "file").touch()
    assert start(code(1), baked, home=tmp_path / "file/home").check() != "original"


def test_an_inherited_engine_is_baked_for_its_heir_alone(tuned, start, baking, tmp_path):
    as_released(tuned())
    baked = baking(start(code(1)))
    assert start(code(2), baked, home=tmp_path / "one").check() == "original"
    assert start(code(1), baked, home=tmp_path / "two").check() != "original"
