import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune import Profile, ServeTuneError
from servetune.traffic.profile import tightest
from servetune.versions import zip_equal

axis = st.lists(st.integers(0, 99), min_size=3, max_size=3).map(sorted)
ranges = st.lists(axis, min_size=1, max_size=4).map(lambda axes: tuple(zip_equal(*axes)))
profiles = st.dictionaries(st.sampled_from(["x", "a.0", "ü:1"]), ranges, min_size=1).map(Profile)


@given(profiles)
def test_a_profile_is_a_value(profile):
    backwards = Profile(dict(reversed(list(profile.items()))))
    assert backwards == profile and hash(backwards) == hash(profile)
    assert Profile.from_json(profile.to_json()) == profile
    assert all(profile.fits({n: r[corner] for n, r in profile.items()}) for corner in range(3))


@given(profiles)
def test_to_and_from_polygraphy(profile):
    pytest.importorskip("polygraphy")
    assert Profile.from_polygraphy(profile.to_polygraphy()) == profile


def test_adding_makes_a_new_profile_and_paths_are_names():
    first = Profile().add("x", (1,), (2,), (3,))
    second = first.add(("batch", "images", 0), (1, 3), (1, 3), (8, 3))
    assert list(first) == ["x"] and second["batch.images.0"] == second["batch", "images", 0]
    assert "batch.images.0" in repr(second) and "(8, 3)" in repr(second)
    with pytest.raises(TypeError):
        first["x"] = second["x"]


@pytest.mark.parametrize(
    "shapes", [((2,), (1,), (3,)), ((1,), (1, 1), (1,)), ((-1,), (1,), (1,)), ((1.5,), (2,), (2,))]
)
def test_a_wrong_range_is_refused_by_name(shapes):
    with pytest.raises(ServeTuneError, match="pixels"):
        Profile().add("pixels", *shapes)


def test_the_tightest_profile_wins():
    found = [Profile({"x": [(1,), (8,), (high,)]}) for high in (64, 16, 32)]
    assert [tightest(found, {"x": (size,)}) for size in (9, 17, 33, 65)] == [1, 2, 0, None]
