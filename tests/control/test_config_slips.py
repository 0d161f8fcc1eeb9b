"""A setting that was meant is never dropped or misread in silence, by `wrap` or by a worker."""

import json
import struct
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from servetune.control.profile_text import parse_profiles
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archive_forms import MANIFEST, Member, write_archive
from servetune.hosts.torchserve.archives import ENTRY, wrap_archive, wrap_members
from servetune.hosts.torchserve.model_config import parse_assignments
from servetune.settings import parse_settings
from servetune.traffic.profile import Profile

HANDLER = """
import torch

class Handler:
    def initialize(self, context):
        self.model = torch.nn.Linear(2, 2).eval()

    def handle(self, data, context):
        return data
"""
HEAD = "servetune:\n  handler: slipped.py\n"
SLIPS = [
    ("servetune:\n\xa0\xa0handler: slipped.py\n\xa0\xa0precisions: fp32\n", "line 2: .*no-break"),
    (HEAD + "\xa0\xa0mode: observe\n", "line 3: .*no-break"),
    (HEAD + "\u3000min_samples: 5\n", "line 3: .*no-break"),
    (HEAD + "  \u200bmode: observe\n", r"line 3: .*u200b.*Did you mean mode"),
    ("servetune:\n  handler:\xa0slipped.py\n", "line 1: .*plain space"),
    (HEAD + "precisions: fp32\n", "line 3: precisions is outside"),
    (HEAD + "store: /var/tuned\n", "line 3: store is outside"),
    (HEAD + "cooldown: 1M\n", "line 3: cooldown is outside"),
    (HEAD + "gate:\n  max_error: 0.01\n", "line 3: gate is outside"),
    (HEAD + "batchSize: 1\nmin-cosine: 0.999\n", "line 4: .*below 'gate:'"),
    ("servetune:\nhandler: slipped.py\nmode: observe\n", "line 3: mode is outside"),
    ("handler:\n  top_k: 3\n  mode: Observe\n" + HEAD, "line 3: mode is outside"),
    ("handler:\n  servetune:\n    handler: slipped.py\n", "line 2: 'servetune' would be ignored"),
    ("Serve_Tune:\n  handler: slipped.py\n", "line 1: 'Serve_Tune' would be ignored"),
    ("servetune.handler: slipped.py\n", "line 1: .*would be ignored"),
    ("servetune:\n  hanlder: slipped.py\n", "line 2: .*Did you mean handler"),
    (HEAD + "servetune:\n  mode: observe\n", "lines 1 and 3"),
    (HEAD + "  mode: observe\n  mode: auto\n", "lines 3 and 4"),
    (HEAD + "  cooldown: 1M\n", "line 3: .*minutes, months"),
    (HEAD + "  min_samples: 0500\n", "line 3: .*octal, which gives 320"),
    (HEAD + "  max_samples: 10.000\n", "line 3: .*10000 or as 10"),
    (HEAD + "  build_timeout: 1:30\n", "line 3: .*hours and minutes"),
    (HEAD + "  min_samples: 1,000\n", "line 3: .*comma"),
    (HEAD + "  gate:\n    max_accuracy_loss: 010\n", "line 4: .*octal"),
    ("n: &n 0500\n" + HEAD + "  min_samples: *n\n", "line 4: .*octal"),
]
OWN_KEYS = [
    "handler:\n  mode: fast\n  store: redis\n  precision: fp16\n  gate: {experts: 8}\n" + HEAD,
    HEAD + "mode: eager\nstore: features\ncalibration: platt\n",
    HEAD + "pt2:\n  compile:\n    mode: auto\nmask: 0755\nlength: 1:30\nlimit: 1M\n",
    HEAD + "servetuned: true\nlogging:\n  servetune: {level: debug}\n",
    "shared: &shared\n  precisions: fp32\n" + HEAD + "  <<: *shared\n",
    HEAD + "  min_speedup: 1.125\n  max_profiles: 04\n  min_samples: '0500'\n  cooldown: 1.1250\n",
]


def files(config, handler=ENTRY, code=HANDLER, **model):
    manifest = {"model": {"handler": handler, "configFile": "c.yaml", **model}}
    texts = {MANIFEST: json.dumps(manifest), "c.yaml": config, "slipped.py": code}
    return {name: Member.of(text.encode()) for name, text in texts.items()}


@pytest.fixture
def wrap(tmp_path):
    """Wraps these files into the folder `out`, and returns the notes."""

    def run(members, *assignments):
        write_archive(tmp_path / "in.mar", members)
        return wrap_archive(tmp_path / "in.mar", tmp_path / "out", parse_assignments(assignments))

    return run


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Loads the folder `out` as TorchServe does, and returns what keeps it from being tuned."""
    from servetune.hosts.torchserve.handler import TunedHandler, Tuner
    from servetune.hosts.torchserve.user_handler import fresh_context

    def load():
        monkeypatch.syspath_prepend(tmp_path / "out")
        monkeypatch.setattr(Tuner, "start", lambda _: None)
        context = fresh_context("m", tmp_path / "out", None, 1)
        handler = TunedHandler(context)
        assert handler.handle(["echo"], context) == ["echo"]
        return handler.tuner.board.off

    yield load
    sys.modules.pop("slipped", None)


@pytest.mark.parametrize(("config", "words"), SLIPS)
def test_wrap_names_the_line_of_a_slip(wrap, config, words):
    with pytest.raises(ServeTuneError, match=f"c.yaml.*{words}"):
        wrap(files(config))


@pytest.mark.parametrize(
    ("config", "words"), [*SLIPS, ("servetune:\nhandler: slipped.py\n", "line 2: the handler")]
)
def test_a_worker_serves_untuned_and_names_the_line_of_a_slip(worker, tmp_path, config, words):
    write_archive(tmp_path / "out", files(config))
    with pytest.raises(ServeTuneError, match=f"c.yaml.*{words}"):
        raise ServeTuneError(worker())


@pytest.mark.parametrize("config", OWN_KEYS)
def test_a_handlers_own_keys_and_plain_numbers_pass(wrap, worker, config):
    assert wrap(files(config)) == []
    assert not worker()


def test_a_key_in_doubt_gets_a_note_unless_the_handler_reads_it(wrap, worker, caplog):
    config = "handler:\n  min_samples: 5\n" + HEAD
    assert wrap(files(config, code=HANDLER + "KEY = 'min_samples'")) == []
    (note,) = wrap(files(config))
    assert "line 2: min_samples is outside" in note
    assert not worker() and "line 2: min_samples is outside" in caplog.text


@pytest.mark.parametrize(
    "other",
    [
        "gpu: &gpu {precisions: fp16}",
        "handler: {retriever: {min_cosine: 0.3}}",
        "servetune_old: {mode: observe}",
    ],
)
def test_a_setting_far_from_the_section_gets_a_note_with_its_line(wrap, worker, other):
    (note,) = wrap(files(f"{other}\n{HEAD}  engine_memory: 1.125GB\n"))
    assert "line 1" in note and not worker()


def test_a_handler_may_have_a_key_of_one_of_our_rare_names(wrap, worker):
    config = "handler:\n  precisions: [fp16]\n" + HEAD
    assert len(wrap(files(config) | {"lib/options.py": Member.of(b"KEY = 'precisions'")})) == 1
    assert not worker()
    assert len(wrap(files(config + "  precisions: auto\n"))) == 1


def test_settings_that_wrap_would_not_use_are_named(wrap):
    (note,) = wrap(files("servetune:\n  handler: other.py\n", "slipped.py"))
    assert "line 2" in note and "--set handler=other.py" in note
    with pytest.raises(ServeTuneError, match=r"c\.yaml, line 1.*--config-file"):
        wrap(files("servetune:\n  precisions: fp32\n", "slipped.py", configFile=None))


@pytest.mark.parametrize(
    ("assignments", "words"),
    [
        (["min_samples=0500"], "--set: .*octal"),
        (["max_samples=10.000"], "--set: .*thousands"),
        (["cooldown=1:30"], "--set: .*hours and minutes"),
        (["cooldown=1M"], "--set: .*months"),
        (["precisions=fp32", "servetune.precisions=int8"], "precisions is given twice"),
        (["gate.max_error=1", "gate={min_equal: 1}"], "gate.max_error is given twice"),
        (["gate={max_error: 1, max_error: 2}"], "gate.max_error is given twice"),
        (["modules=" + "[" * 5000], "nested too deeply"),
    ],
)
def test_an_assignment_is_not_misread_either(wrap, assignments, words):
    with pytest.raises(ServeTuneError, match=words):
        wrap(files(HEAD), *assignments)


def test_an_assignment_mends_a_number_in_the_file(wrap, worker):
    wrap(files(HEAD + "  min_samples: 0500\n"), "min_samples=500")
    assert not worker()


@given(
    st.integers(1, 999_999), st.sampled_from(["{}", "0{}", "{:,}", "{:_}", "{:07}"]), st.booleans()
)
def test_a_count_is_read_as_it_was_meant_or_refused(tmp_path_factory, count, form, european):
    typed = form.format(count).replace(",", "." if european else ",")
    try:
        made = wrap_members(
            tmp_path_factory.getbasetemp(), files(f"{HEAD}  build_threads: {typed}"), {}, []
        )
    except ServeTuneError as error:
        assert "line 3" in str(error) and typed != str(count)
    else:
        section = yaml.safe_load(made["c.yaml"].read())["servetune"]
        assert parse_settings(section).build_threads == count


CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1200))


@pytest.mark.parametrize(
    "members",
    [
        files(HEAD + "x: " + "[" * 5000 + "]" * 5000),
        files(HEAD + "".join(" " * n + "x:\n" for n in range(1000))),
        files(CHAIN + HEAD + "  mode: *a1200\n"),
        files("z: &z []\n" + CHAIN + HEAD + "A: *a1200\n"),
        files(HEAD) | {MANIFEST: Member.of(b"[" * 100_000)},
        files(HEAD, extra=json.loads("[" * 500 + "]" * 500)),
    ],
)
def test_deep_nesting_in_an_archive_gets_a_message(wrap, members):
    with pytest.raises(ServeTuneError, match=r"levels deep|servetune\.mode is \[\[\["):
        wrap(members)


@pytest.mark.parametrize("read", [parse_profiles, Profile.from_json])
def test_a_profile_that_is_too_deep_or_repeats_an_input_gets_a_message(read):
    with pytest.raises(ServeTuneError, match="levels deep"):
        read('{"x": ' * 100_000)
    shapes = '"x": {"min": [1], "opt": [1], "max": [1]}'
    with pytest.raises(ServeTuneError, match="'x' is given twice"):
        read(f"{{{shapes}, {shapes}}}")


@pytest.mark.parametrize("header", ["[" * 4000, "-" * 9000 + "1", "{[]: 1}"], ids=len)
def test_a_calibration_file_with_a_deep_header_gets_a_message(tmp_path, header):
    from servetune.tuning.calibration.conform import CalibrationLimits
    from servetune.tuning.calibration.folder import check_sizes

    class Inputs:
        def only_name(self, _):
            return "x"

    (tmp_path / "0.npy").write_bytes(
        b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode()
    )
    with pytest.raises(ServeTuneError, match="cannot be read"):
        check_sizes(tmp_path / "0.npy", Inputs(), CalibrationLimits())


@pytest.mark.parametrize("handler", ["gone.py", "gone", "gone:handle", "src/gone.py:handle"])
def test_an_archive_without_its_handler_is_refused(wrap, handler):
    with pytest.raises(ServeTuneError, match=r"not in the archive.*slipped\.py"):
        wrap(files("", handler))
    with pytest.raises(ServeTuneError, match="not in the archive"):
        wrap(files(f"servetune:\n  handler: {handler}\n"))


@pytest.mark.parametrize(
    ("handler", "notes"),
    [
        ("slipped:handle", 0),
        ("src/slipped.py", 0),
        ("text_classifier", 0),
        ("firm.serve:handle", 1),
    ],
)
def test_a_handler_that_torchserve_can_find_is_accepted(wrap, handler, notes):
    assert len(wrap(files("", handler))) == notes
