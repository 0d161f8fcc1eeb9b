import codecs

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.model_config import ModelConfig, apply_overrides, parse_assignments

SECTION = {"handler": "mine.py", "gate": {"min_cosine": 0.9}}
# Spellings that SnakeYAML and PyYAML read differently, or that a load and dump would change.
REST = "# why\nscale: 1e3\nquoted: '1e3'\nmask: 0o17\nflag: on\ntime: 1:30\nname: Zoë\n"


def edited(text):
    content = text.encode() if isinstance(text, str) else text
    return ModelConfig(content, "config.yml").with_section(SECTION).decode()


@pytest.mark.parametrize(
    "text",
    [
        REST,
        REST.rstrip(),
        REST + "servetune:\n",
        "servetune:\n  mode: auto # old\n  precisions:\n  - int8\n" + REST,
        "servetune: {mode: auto}\n" + REST,
        codecs.BOM_UTF8 + REST.replace("\n", "\r\n").encode(),
        REST.encode("utf-16"),
    ],
)
def test_the_rest_of_the_file_keeps_its_text(text):
    result = edited(text)
    assert REST in result
    assert yaml.safe_load(result) == {**yaml.safe_load(REST), "servetune": SECTION}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# nothing\n",
        "{batchSize: 2, scale: 1e3}",
        "  batchSize: 2\n  scale: 1e3\n",
        "---\nscale: 1e3\n...\n",
        "servetune:\n  min_samples: &n 5\nbatchSize: *n\nscale: 1e3\n",
        "n: &n 5\nservetune:\n  min_samples: *n\nscale: 1e3\n",
        "base: &base {a: 1}\nhandler:\n  <<: *base\nprompt: |\n  no last newline",
        "batchSize: 1\nbatchSize: 2\n",
    ],
)
def test_other_layouts_keep_their_meaning(text):
    result = edited(text)
    assert yaml.safe_load(result) == {**(yaml.safe_load(text) or {}), "servetune": SECTION}
    assert ("scale: 1e3" in result) == ("scale: 1e3" in text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("servetune:\n  mode: auto\nservetune:\n  min_samples: 5\n", "lines 1 and 3"),
        ("servetune:\n  gate:\n    max_error: 1\n    max_error: 2\n", "gate.max_error is given"),
        ("servetune:\n\tmode: auto\n", "line 2.*not tabs"),
        ("ServeTune:\n  mode: auto\n", "'ServeTune' would be ignored"),
        ("servetune.mode: auto\n", "would be ignored"),
        ("servetune:\nmin_samples: 5\n", "line 2.*Indent it"),
        ("- batchSize\n", "holds a list"),
        ("a: 1\nname: Zoë\n".encode("latin-1"), "line 2: not UTF-8"),
        ("a: 1\n---\nb: 2\n", "not valid YAML"),
    ],
)
def test_slips_are_named(text, words):
    with pytest.raises(ServeTuneError, match=f"config.yml.*{words}"):
        edited(text)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab:# "), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from(["handler", "pt2", "servetune", "z"]), values),
    st.sampled_from([True, False, None]),
)
def test_only_the_section_changes_and_a_second_edit_changes_nothing(config, flow):
    once = edited(yaml.safe_dump(config, default_flow_style=flow))
    assert yaml.safe_load(once) == {**config, "servetune": SECTION}
    assert edited(once) == once


def test_assignments_are_typed_and_dotted_keys_nest():
    overrides = parse_assignments(
        [
            "min_samples = 50",
            "precisions=[fp16, int8]",
            "servetune.gate.max_error=0.1",
            "gate.outputs.boxes.0=values",
            "gate.metric=metrics.py:loss",
        ]
    )
    assert apply_overrides(SECTION, overrides) == {
        "handler": "mine.py",
        "min_samples": 50,
        "precisions": ["fp16", "int8"],
        "gate": {
            "min_cosine": 0.9,
            "max_error": 0.1,
            "outputs": {"boxes.0": "values"},
            "metric": "metrics.py:loss",
        },
    }
    assert SECTION["gate"] == {"min_cosine": 0.9}


@pytest.mark.parametrize("assignment", ["min_samples", "=5", "mode="])
def test_an_assignment_needs_a_key_and_a_value(assignment):
    with pytest.raises(ServeTuneError, match="KEY=VALUE"):
        parse_assignments([assignment])
