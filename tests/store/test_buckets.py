"""Where a bucket differs from a folder, on a real S3 server."""

import uuid

import pytest

from servetune.control import operations
from servetune.errors import StoreError, Unreachable
from servetune.store.store import Store

faults = pytest.importorskip("botocore.exceptions")
pytestmark = pytest.mark.parametrize("home", ["s3"], indirect=True)


def client_of(blobs):
    blobs.get("connect")
    return blobs._made


def versioned(home):
    name = uuid.uuid4().hex
    client = client_of(Store(home).documents.blobs)
    client.create_bucket(Bucket=name)
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    return client, name


def raising(error):
    def hook(**_):
        raise error

    return hook


def test_a_timeout_is_blamed_on_the_bucket_and_a_local_path_on_the_disk(home, tmp_path):
    for kind in (faults.ReadTimeoutError, faults.ConnectTimeoutError):
        blobs = Store(home).documents.blobs
        client_of(blobs).meta.events.register("before-call.s3", raising(kind(endpoint_url="x")))
        with pytest.raises(Unreachable, match="Timeout"):
            blobs.get("a")
    with pytest.raises(FileNotFoundError):
        Store(home).documents.blobs.upload("a", tmp_path / "missing")


def test_a_worker_says_what_the_bucket_answered(home, rig):
    worker = rig("Classifier", home=home)
    denied = faults.ClientError({"Error": {"Code": "AccessDenied"}}, "GetObject")
    documents = worker.tuner.model.store.documents
    documents.blobs._made.meta.events.register("before-call.s3", raising(denied))
    documents._polled.clear()
    worker.step()
    assert "(AccessDenied)" in worker.tuner.heartbeat.problem


def test_a_server_that_ignores_conditions_is_refused_with_advice_for_google(home):
    def ignore(params, **_):
        for name in ("IfMatch", "IfNoneMatch"):
            params.pop(name, None)

    blobs = Store(home).documents.blobs
    client_of(blobs).meta.events.register("provide-client-params.s3.PutObject", ignore)
    with pytest.raises(StoreError, match=r"Google Cloud Storage does not.*shared folder"):
        blobs.swap("k.json", None, b"1")
    assert blobs.get("k.json") is None


def test_purge_leaves_no_old_version_in_a_versioned_bucket(home, rig):
    client, name = versioned(home)
    worker = rig("Classifier", home=f"s3://{name}/store")
    worker.send(5)
    worker.store.note("Build finished: ValueError: a secret")
    client.put_object(Bucket=name, Key="store/models/m2/other", Body=b"1")
    client.put_object(Bucket=name, Key="store/models/m2/other", Body=b"2")
    assert "Deleted 5 samples" in worker.order(operations.purge)

    versions = client.list_object_versions(Bucket=name)["Versions"]
    assert not [v["Key"] for v in versions if "/traffic/" in v["Key"]]
    assert sum(v["Key"].endswith("other") for v in versions) == 2
    for v in versions:
        body = client.get_object(Bucket=name, Key=v["Key"], VersionId=v["VersionId"])["Body"]
        assert b"a secret" not in body.read()
    assert worker.status()["events"][-1]["what"] == "The samples were purged."


def test_leave_to_list_versions_is_needed_only_where_there_are_some(home):
    denied = faults.ClientError({"Error": {"Code": "AccessDenied"}}, "ListObjectVersions")
    plain, keeping = (Store(url).documents.blobs for url in (home, f"s3://{versioned(home)[1]}"))
    for blobs in (plain, keeping):
        client_of(blobs).meta.events.register("before-call.s3.ListObjectVersions", raising(denied))
    plain.shred("models/m")
    with pytest.raises(StoreError, match="s3:ListBucketVersions"):
        keeping.shred("models/m")
