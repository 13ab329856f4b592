from webhooks.providers import GitHub

from .suite import ProviderSuite


class TestGitHub(ProviderSuite):
    name = "github"
    provider = GitHub()
    signature_headers = ("X-Hub-Signature-256",)
    given = {"id": "delivery-1", "type": "issues"}
    references = {"9001", "example/shop#17"}
    expected = ("delivery-1", "issues.opened", None, {"action": "opened"})

    def events_of(self, case):
        return [(event["id"], "issues.opened") for event in case["events"]]

    def test_published(self, lite):
        self.check_published(lite)

    def test_a_handler_for_the_event_matches_each_action(self, events):
        matched = []
        for pattern in ("issues", "issues.opened", "issues.closed", "issue"):
            self.source.on(pattern, name=pattern)(lambda event, p=pattern: matched.append(p))
        self.post(self.signed())
        assert matched == ["issues", "issues.opened"]
