import pytest

from servetune import versions


def pytest_runtest_setup():
    if not versions.traces():
        pytest.skip("needs an old torch: run `make test-oldest`")
