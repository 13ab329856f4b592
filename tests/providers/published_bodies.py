"""Example bodies that vendors publish. They are kept beside the checkout, not in it."""

import pytest

from .suite import PUBLISHED


def published_files(name, pattern="*.json"):
    paths = sorted((PUBLISHED.parent / "published" / name).glob(pattern))
    if not paths:
        pytest.skip("the vendors' own examples are not beside this checkout, in ../shared")
    return [path.read_bytes() for path in paths]


class HasPublishedBodies:
    def test_published_bodies_are_accepted_with_distinct_ids(self, events):
        for body in published_files(self.name):
            before = len(events)
            assert self.post(self.signed(body)).status_code == 200
            assert len(events) > before
        assert len({event.id for event in events}) == len(events) == len(self.shop.states())
        assert all(event.occurred_at for event in events)
