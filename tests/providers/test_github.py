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


def from_apps(shop, *installations, **changes):
    bodies = [
        {"ref": "main", **changes, **({"installation": {"id": it}} if it else {})}
        for it in installations
    ]
    return [shop.deliver(it, "source", id="guid", type="push").status_code for it in bodies]


def test_one_event_from_two_apps_and_a_repositorys_webhook_runs_once(lite):
    lite.ledger("source", GitHub())
    assert from_apps(lite, 1, 2, None) == [200, 200, 200]
    assert [each["state"] for each in lite.json("list")] == ["done"]
    assert from_apps(lite, 2, ref="other") == [422]
    assert lite.effects() == ["guid"]


def test_with_the_installation_as_tenant_it_runs_for_each_app(lite):
    lite.ledger(
        "source", GitHub(), tenant=lambda event: event.payload.get("installation", {}).get("id")
    )
    assert from_apps(lite, 1, 2, 1, None) == [200] * 4
    assert lite.effects() == ["guid"] * 3
