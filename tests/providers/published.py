"""Examples that vendors publish. They are kept beside the checkout, not in it."""

import pytest

from ..support.servers import ROOT


def published_files(pattern):
    """The bytes of each file that matches, by its name. With none, the test is skipped."""
    paths = sorted((ROOT.parent / "shared/providers").glob(pattern))
    if not paths:
        pytest.skip("the vendors' own examples are not beside this checkout, in ../shared")
    return {path.name: path.read_bytes() for path in paths}


def published_file(path):
    (content,) = published_files(path).values()
    return content


class PublishedBodies:
    """Mixed into a `ProviderSuite`. Each JSON file in published/<name>/ is one request's body."""

    #: Some vendors leave the time out of their examples.
    examples_lack_times = False

    def test_published_bodies_are_accepted_with_distinct_ids(self, events):
        for name, body in published_files(f"published/{self.name}/*.json").items():
            before = len(events)
            assert self.post(self.signed(body)).status_code == 200, name
            assert len(events) > before, name
        assert len({event.id for event in events}) == len(events) == len(self.shop.states())
        assert all(event.type for event in events)
        if self.expected[2] and not self.examples_lack_times:
            assert all(event.occurred_at for event in events)
