"""Today's code, given the store, the archives, the jar and the job that the released code made.

They share a file so that one run of the released server does for all, in parallel runs too.
"""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from compat.releases import HERE, TODAY
from compat.sites import Site

pytestmark = pytest.mark.server

REGATED = {"trigger": "the gate has new rules", "outcome": "kept", "candidates": []}
COUNTERS = {"fallbacks", "faults", "shadow_figures"}
"""Their keys are whatever has happened so far."""


@pytest.fixture(scope="module")
def made(old, tmp_path_factory):
    """All that the released code leaves behind. No test writes to it."""
    folder, archives = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("archives")
    plain = folder / "plain"
    (plain / "MAR-INF").mkdir(parents=True)
    model = {"modelName": "small", "modelVersion": "1.0", "handler": "handler.py"}
    (plain / "MAR-INF/MANIFEST.json").write_text(json.dumps({"runtime": "python", "model": model}))
    shutil.copy(HERE / "handler.py", plain)
    settings = ["--set", "precisions=fp32", "--set", "min_speedup=0"]
    old.command("wrap", plain, "-o", archives / "wrapped.mar", *settings)
    old.command("wrap", plain, "-o", archives / "defaults.mar")
    old.command("endpoint", folder / "plugins")

    with Site(old, folder, archives) as site:
        site.server.register("small", "wrapped.mar")
        site.hold("small").touch()
        site.send("small")
        building = site.until_status("small", "a builder", lambda status: status["builder"])
        site.hold("small").unlink()
        site.until("small", "an engine", lambda: site.send("small", 1) != {"original"}, pause=0.5)
        tuned = site.until_status("small", "the end", lambda s: s["engine"] and is_idle(s))
        old.command("bake", "small", "-o", archives / "baked.mar", home=site.home)
        listed, job = old.status(site.home), site.job("small")
    return SimpleNamespace(
        archives=archives,
        plain=plain,
        plugins=folder / "plugins",
        home=site.home,
        engine=tuned["engine"]["id"],
        builds=tuned["builds"],
        statuses=[building, tuned],
        listed=listed,
        job=job,
    )


@pytest.fixture(scope="module")
def site(made, tmp_path_factory):
    """Today's server, on a copy of the old store and with the old jar."""
    folder = tmp_path_factory.mktemp("today")
    shutil.copytree(made.home, folder / "home")
    with Site(TODAY, folder, made.archives, plugins_path=str(made.plugins)) as site:
        yield site


@pytest.fixture
def serve(old, made, site):
    """Serves an archive for one test. With a `pin`, on a copy of the old model pinned to that."""
    names = []

    def start(name, archive="wrapped.mar", pin=None):
        if pin:
            shutil.copytree(made.home / "models/small", site.home / "models" / name)
            old.command("pin", name, pin, home=site.home)
        site.server.register(name, archive)
        names.append(name)

    yield start
    for name in names:
        assert site.server.manage("DELETE", f"/models/{name}").status == 200


def is_idle(status):
    """A status is read in parts, so it may lack the builder and yet show its build unfinished."""
    return not status["builder"] and all(build["finished"] for build in status["builds"])


def assert_keeps_the_engine(site, model, engine, builds):
    """It serves before and after today's gate has judged it, and no candidate is built."""
    site.until_served_by(model, engine)
    assert site.send(model) == {engine}
    status = site.until_status(
        model, "the new gate", lambda s: len(s["builds"]) > len(builds) and is_idle(s)
    )
    later = status["builds"][len(builds) :]
    assert [{key: build[key] for key in REGATED} for build in later] == [REGATED] * len(later)
    assert [stored["id"] for stored in status["engines"]] == [engine]
    assert site.send(model) == {engine}


def keys(document, path=""):
    """The path of every key, at any depth."""
    if isinstance(document, list):
        return {key for item in document for key in keys(item, f"{path}[]")}
    found = set()
    for key, value in document.items() if isinstance(document, dict) else ():
        found |= {f"{path}.{key}", *(() if key in COUNTERS else keys(value, f"{path}.{key}"))}
    return found


def test_the_old_store_and_wrapped_archive_serve_their_engine(made, site, serve):
    serve("small")
    assert_keeps_the_engine(site, "small", made.engine, made.builds)


def test_the_old_baked_archive_serves_its_engine_from_an_empty_store(made, tmp_path):
    with Site(TODAY, tmp_path, made.archives) as site:
        site.server.register("small", "baked.mar")
        assert_keeps_the_engine(site, "small", made.engine, [])


def test_an_old_pin_of_the_original_holds_until_it_is_lifted(made, site, serve):
    serve("overruled", pin="original")
    assert site.send("overruled") == {"original"}
    status = site.until_status("overruled", "the pin", lambda s: "Pinned" in s["why"])
    assert (status["pin"], status["engine"], status["builder"]) == ("original", None, None)
    assert len(status["builds"]) == len(made.builds)
    assert site.send("overruled") == {"original"}
    TODAY.command("unpin", "overruled", home=site.home)
    site.until_served_by("overruled", made.engine)


def test_an_old_pin_of_the_engine_holds_and_status_has_every_key(made, site, serve):
    serve("pinned", pin=made.engine)
    site.until_served_by("pinned", made.engine)
    assert site.send("pinned") == {made.engine}
    tuned = site.until_status("pinned", "the pin", lambda s: s["engine"] and "Pinned" in s["why"])
    assert (tuned["pin"], tuned["builder"]) == (made.engine, None)
    assert len(tuned["builds"]) == len(made.builds)
    assert keys(made.listed) - keys(TODAY.status(site.home)) == set()

    site.hold("pinned").touch()
    TODAY.command("rebuild", "pinned", home=site.home)
    building = site.until_status("pinned", "a builder", lambda status: status["builder"])
    assert {"[].builder.stage", "[].builds[].candidates[].verdict"} < keys(made.statuses)
    assert keys(made.statuses) - keys([building, tuned]) == set()


def test_the_old_jar_reaches_every_route(old, made, site, serve):
    serve("managed", pin=made.engine)
    site.hold("managed").touch()
    site.until_served_by("managed", made.engine)
    site.until_status("managed", "the worker's word", lambda status: status["state"] == "tuned")

    def call(method, path, code=200):
        reply = site.server.manage(method, f"/servetune{path}")
        assert reply.status == code, reply.text
        return reply.json()

    steps = [
        ("rebuild", made.engine),
        ("reload", made.engine),
        ("pin?engine=original", "original"),
        ("unpin", made.engine),
        ("pin", made.engine),
        ("rollback", "original"),
    ]
    actions = old.value("servetune.control.endpoint.routes", "list(_ACTIONS)")
    assert {step.partition("?")[0] for step, _ in steps} == set(actions)
    assert "managed" in [status["model"] for status in call("GET", "")["models"]]
    assert call("GET", "/managed")["pin"] == made.engine
    for step, engine in steps:
        assert call("POST", f"/managed/{step}").keys() >= {"code", "message"}
        assert site.send("managed", 1) == {engine}, step
    assert site.job("managed")["order"]["trigger"] == "operator"
    assert call("GET", "/managed/1.0")["engines"][0]["banned"]
    call("POST", "/managed/reload", 409)
    call("GET", "/absent", 404)


def test_a_worker_has_every_old_setting_at_its_old_default(old, site, serve):
    serve("defaults", "defaults.mar")
    site.hold("defaults").touch()
    site.send("defaults")
    found = site.job("defaults")["settings"]
    wanted = old.value(
        "servetune.settings", "Settings(handler='handler.py').model_dump(mode='json')"
    )
    found["gate"] = {key: found["gate"][key] for key in wanted["gate"]}
    assert {key: found[key] for key in wanted} == wanted


def test_wrap_takes_every_old_setting(old, made, tmp_path):
    settings = old.value("servetune.settings", "Settings().model_dump(mode='json')")
    settings |= {f"gate.{key}": value for key, value in settings.pop("gate").items()}
    settings["handler"] = "handler.py"
    options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    TODAY.command("wrap", made.plain, "-o", tmp_path / "wrapped", *options)
    written = (tmp_path / "wrapped/model-config.yaml").read_text()
    assert [key for key in settings if f" {key.removeprefix('gate.')}:" not in written] == []


BUILD_HERE = "from servetune.tuning.dispatch import build_here; build_here(input())"


@pytest.mark.parametrize(
    "arguments", [("-m", "servetune.tuning.builder"), ("-c", BUILD_HERE)], ids=["local", "ray"]
)
def test_the_builder_takes_an_old_workers_job(made, tmp_path, monkeypatch, arguments):
    """The order is the cheapest that does real work: load the model, and gate what serves."""
    home = shutil.copytree(made.home, tmp_path / "home")
    monkeypatch.setenv("COMPAT_FOLDER", str(tmp_path))
    job = made.job | {"home": str(home), "model_dir": str(made.plain), "python_path": []}
    job |= {"parent": os.getpid(), "order": job["order"] | {"trigger": REGATED["trigger"]}}
    TODAY.python(*arguments, input=json.dumps(job), home=home, process_group=0)
    (build,) = TODAY.status(home, "small")["builds"][len(made.builds) :]
    assert {key: build[key] for key in REGATED} == REGATED
