import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    from tests.report.browser import Browser

    instance = Browser(request.param, tmp_path_factory.mktemp("browser"))
    yield instance
    instance.driver.quit()


@pytest.fixture(scope="session")
def shared():
    """The directory that holds the real recordings."""
    if not os.environ.get("AEDFAST_SHARED"):
        pytest.skip("set AEDFAST_SHARED to the directory of real recordings")
    return Path(os.environ["AEDFAST_SHARED"]).resolve()
