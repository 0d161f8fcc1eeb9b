"""A real S3 server and a real Ray cluster, each on loopback and ended by its owner."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.scratch import scratch_folder
from servetune.hosts.torchserve.client import HOST
from servetune.hosts.torchserve.processes import Family
from servetune.hosts.torchserve.server import free_ports, listening
from servetune.versions import zip_equal

BUCKET = "s3://fleet"


def find_weed() -> str | None:
    """SeaweedFS's program: on PATH, or where `.ci/run` puts it."""
    return shutil.which("weed") or shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin")


def why_not(*modules: str) -> str | None:
    if not find_weed():
        return "needs SeaweedFS on PATH: micromamba install -c conda-forge seaweedfs"
    missing = [name for name in ("boto3", *modules) if not importlib.util.find_spec(name)]
    return f"needs {missing[0]}" if missing else None


class S3Server:
    """`env` leads boto3 to it. A stopped one can be started again, with its data and ports."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, None
        parts = [f"{p}.port{g}" for p in ("master", "volume", "filer", "s3") for g in ("", ".grpc")]
        self._ports = dict(zip_equal(parts, free_ports(len(parts))))
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "local",
            "AWS_SECRET_ACCESS_KEY": "local",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "SERVETUNE_CACHE": str(folder / "cache"),
        }

    def __enter__(self) -> S3Server:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        folder = self._folder
        keys = [{"accessKey": "local", "secretKey": "local"}]
        user = {"name": "local", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        options = {"ip": HOST, "dir": folder, "s3.config": "s3.json", "s3.port.iceberg": 0}
        options |= {"master.peers": "none", "master.telemetry": "false", "volume.max": 64}
        options |= {"master.volumeSizeLimitMB": 256, "volume.minFreeSpace": "100MiB"}
        options |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock", **self._ports}
        command = [find_weed(), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
        with (folder / "weed.log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id="local",
            aws_secret_access_key="local",
            config=Config(retries={"total_max_attempts": 1}),
        )
        bucket, deadline = BUCKET.removeprefix("s3://"), time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(BotoCoreError, ClientError):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=bucket)
                client.put_object(Bucket=bucket, Key="ready", Body=b"ready")
                return
            time.sleep(0.3)
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start. See {folder / 'weed.log'}.")

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def ray_cluster(folder: Path, for_driver: bool = False) -> Iterator[str]:
    """One node with one CPU, in this process's environment. Yields a client's address."""
    head, client = free_ports(2)
    # Without this file Ray asks cloud metadata services where it runs, statistics on or off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    own = {
        "HOME": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # gRPC's fork handlers now and then abort the server that Ray starts for a client, which
        # is told only after the timeout below (ray-project/ray#63202).
        "GRPC_ENABLE_FORK_SUPPORT": "0",
        # On a busy machine, Ray needs more than its usual 30 seconds to take a client on.
        "RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S": "90",
    }
    with scratch_folder("/tmp") as short:
        options = f"start --head --block --node-ip-address={HOST} --port={head} --num-cpus=1"
        options += f" --ray-client-server-port={client} --num-gpus=0 --temp-dir={short}"
        options += (
            " --include-dashboard=false --disable-usage-stats --object-store-memory=100000000"
        )
        family = Family(
            "ray.scripts.scripts",
            options.split(),
            cwd=folder,
            env={**os.environ, **own},
            log=folder / "ray.log",
        )
        try:
            deadline = time.monotonic() + 120
            while not listening(client):
                if family.leader.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Ray did not start:\n{(folder / 'ray.log').read_text()}")
                time.sleep(0.2)
            yield f"{HOST}:{head}" if for_driver else f"ray://{HOST}:{client}"
        finally:
            family.end(0)
