import uuid

import pytest

from benchmarks.fleet.services import BUCKET, S3Server, why_not


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if reason := why_not():
        pytest.skip(reason)
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["folder", "s3"])
def home(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return tmp_path / "home"
    for name, value in request.getfixturevalue("s3").env.items():
        monkeypatch.setenv(name, value)
    return f"{BUCKET}/{uuid.uuid4().hex}"
