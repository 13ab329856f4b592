import time
from types import SimpleNamespace

import pytest
import responses

from webhooks.backfill import api


@pytest.fixture
def mock():
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        yield mock


@pytest.fixture
def waits(monkeypatch):
    """The seconds that a client would have slept."""
    waits = []
    monkeypatch.setattr(api, "time", SimpleNamespace(sleep=waits.append, time=time.time))
    return waits
