import pytest
import time_machine

from webhooks.providers import Linear
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite


class TestLinear(ProviderSuite):
    name = "linear"
    provider = Linear()
    signature_headers = ("Linear-Signature",)
    references = {"issue-sample-1", "SHOP-42"}
    expected = (None, "Issue.create", "2026-12-11T14:40:00+00:00", {"identifier": "SHOP-42"})

    def changed_sample(self):
        return overlay(self.sample, {"data.priority": 1})

    def events_of(self, case):
        return [(None, "Issue.create") for _ in case["events"]]

    def source_for(self, case):
        # The SDK, which judged the vectors, allows 60 s.
        return Linear(tolerance=60), case["secret"]

    @pytest.mark.parametrize("delay", [61, 3600, 6 * 3600])
    def test_a_retry_that_keeps_its_time_runs_once(self, events, delay):
        with time_machine.travel(1797000000, tick=False) as clock:
            retry = self.signed()
            clock.shift(delay)
            assert [self.post(retry).status_code for _ in range(2)] == [200, 200]
        assert len(events) == 1

    def test_a_later_attempt_under_another_delivery_header_is_a_duplicate(self, events):
        with time_machine.travel(1797000000, tick=False) as clock:
            self.post(self.signed())
            clock.shift(3600)
            retry = self.signed().with_headers({"Linear-Delivery": "other"})
            assert retry.json["webhookTimestamp"] == 1797003600000
            assert self.post(retry).headers["Idempotent-Replayed"] == "true"

    def test_the_unsigned_time_header_refreshes_nothing(self, lite):
        self.shop, self.signers = lite, [(self.provider, self.secrets[0])]
        lite.source("source", Linear(tolerance=60))
        with time_machine.travel(1797000000, tick=False) as clock:
            old = self.signed()
            clock.shift(3600)
            self.assert_refused(old.with_headers({"Linear-Timestamp": "1797003600000"}))

    def test_a_handler_for_the_entity_matches_each_action(self, events):
        matched = []
        for pattern in ("Issue", "Issue.update", "Issue.create", "IssueLabel"):
            self.source.on(pattern, name=pattern)(lambda event, p=pattern: matched.append(p))
        self.shop.deliver(self.sample, "source", type="Issue.update")
        assert matched == ["Issue", "Issue.update"]

    def test_an_imported_body_is_the_same_event(self, events):
        live = self.signed()
        self.post(live)
        (imported,) = self.provider.parse(
            self.provider.delivery_composer().compose(live.json, None, None)
        )
        assert (imported.id, imported.payload) == (events[0].id, events[0].payload)
