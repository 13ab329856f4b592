"""Checks for providers whose vendors publish example bodies."""

import json

import pytest

from .suite import PUBLISHED


class PublishedExamples:
    """Mixed into a `ProviderSuite`. Each file holds a `body` and its `source`."""

    def test_published_examples_are_distinct_events(self, events):
        paths = sorted(PUBLISHED.parent.glob(f"published/{self.name}/*.json"))
        if not paths:
            pytest.skip("the vendors' own examples are not beside this checkout, in ../shared")
        for path in paths:
            body = json.loads(path.read_text())["body"]
            assert self.post(self.signed(body)).status_code == 200, path.name
        assert len({event.id for event in events}) == len(paths)
