import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune.errors import ServeTuneError
from servetune.settings import GateSettings, Settings, parse_settings


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("precisions", "INT8", ("int8",)),
        ("precisions", "fp16, int8", ("fp16", "int8")),
        ("precisions", "Auto", None),
        ("min_samples", "300", 300),
        ("disk_budget", "2GB", 2 * 10**9),
        ("cooldown", "10m", 600),
        ("cooldown", "2 Hours", 7200),
        ("shadow_share", "5%", 0.05),
        ("mode", " Observe", "observe"),
        ("cooldown", "10 MIN", 600),
        ("cooldown", "0.125", 0.125),
        ("min_samples", "0500", 500),
        ("min_speedup", "1.125", 1.125),
        ("shadow_share", "2.125%", 0.02125),
        ("disk_budget", "500M", 5 * 10**8),
        ("disk_budget", "1.5 GiB", 3 * 2**29),
    ],
)
def test_settings_as_people_type_them(key, typed, meant):
    assert getattr(parse_settings({key: typed}), key) == meant


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"precision": "int8"}, "Did you mean precisions?"),
        ({"min_cosine": 0.9}, "Did you mean gate.min_cosine?"),
        ({"precisions": ["int4"]}, "Did you mean int8?"),
        ({"cooldown": "5ms"}, "a time such as"),
        ({"disk_budget": "lots"}, "a size such as"),
        ({"min_samples": True}, "expected a number"),
        ({"min_samples": 5000}, "raise max_samples"),
        ("int8", "should hold settings"),
        ({"cooldown": "1M"}, "Write 1m for minutes"),
        ({"cooldown": "1.500s"}, "as 1500 or as 1.5"),
        ({"disk_budget": "1.024MB"}, "as 1024 or as 1.0240"),
        ({"disk_budget": "2000,5MB"}, "a comma may mark"),
        ({"disk_budget": "2GB 500MB"}, "a size such as"),
        ({"shadow_share": "0,5%"}, "a comma may mark"),
        ({"builder_resources": {"avx512": 1, "min_samples": 5}}, "Indent it less"),
        ({"gate": {"mode": "observe"}}, "Indent it as far as 'gate:'"),
    ],
)
def test_a_wrong_setting_is_named_with_its_remedy(section, words):
    with pytest.raises(ServeTuneError, match=re.escape(words)):
        parse_settings(section)


values = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)


@given(st.dictionaries(st.sampled_from(list(Settings.model_fields)), values | st.lists(values)))
def test_any_section_gives_settings_or_a_message(section):
    try:
        settings = parse_settings(section)
    except ServeTuneError as error:
        assert str(error).startswith("servetune.")
    else:
        assert Settings.model_validate_json(settings.model_dump_json()) == settings


def test_only_settings_that_judge_an_engine_orphan_it():
    usual = Settings().gated_under()
    assert Settings(cooldown=1, mode="observe").gated_under() == usual
    assert Settings(gate={"min_cosine": 0.999}).gated_under() != usual


def test_settings_have_the_digests_that_stored_engines_were_filed_under():
    section = {"precisions": "int8, fp32", "min_speedup": 1.125, "gate": {"min_cosine": "99.5%"}}
    assert [parse_settings(s).gated_under() for s in ({}, section)] == [
        "1c9d45557216",
        "b9f3b3c6970e",
    ]


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    names = [*Settings.model_fields, *GateSettings.model_fields]
    assert [name for name in names if f"`{name}`" not in page] == []
