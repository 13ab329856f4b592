from dataclasses import replace

import pytest
from shopify_app import ShopifyApp

from webhooks.errors import NotAnEvent
from webhooks.providers import Shopify

from .suite import URL, ProviderSuite


class TestShopify(ProviderSuite):
    name = "shopify"
    provider = Shopify()
    signature_headers = ("X-Shopify-Hmac-Sha256",)
    given = {"id": "webhook-1", "type": "orders/paid"}
    references = {"5500000001042"}
    expected = ("webhook-1", "orders/paid", None, {"total_price": "42.00"})

    def changed_sample(self):
        return {**self.sample, "total_price": "1.00"}

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        request = {
            "method": "POST",
            "url": URL,
            "headers": dict(ours.headers),
            "body": ours.body.decode(),
        }
        assert ShopifyApp("client-id", self.secrets[0]).verify_webhook_req(request).ok

    @pytest.mark.parametrize("prefix", ["X-Shopify-", "Shopify-"])
    def test_headers_with_and_without_the_x(self, events, prefix):
        ours = self.signed().with_headers(
            {"X-Shopify-Triggered-At": "2026-12-11T14:40:00.123456789Z"}
        )
        headers = {name.replace("X-Shopify-", prefix): it for name, it in ours.headers.items()}
        assert self.post(replace(ours, headers=headers)).json == {"received": ["webhook-1"]}
        assert events[0].type == "orders/paid"
        assert events[0].occurred_at.isoformat() == "2026-12-11T14:40:00.123456+00:00"

    def test_an_equal_body_under_another_id_is_another_event(self, events):
        self.post(self.signed())
        self.post(self.signed().with_headers({"X-Shopify-Webhook-Id": "webhook-2"}))
        assert [event.id for event in events] == ["webhook-1", "webhook-2"]

    def test_no_id_is_invented_for_a_bare_body(self):
        with pytest.raises(NotAnEvent, match="X-Shopify-Webhook-Id"):
            self.provider.parse(self.provider.delivery_composer().compose(self.sample, None, None))


def test_deliver_names_the_shop(lite):
    source = lite.source(
        "s", Shopify(), tenant=lambda event: event.headers["X-Shopify-Shop-Domain"]
    )
    source.on("orders/paid")(lambda event: lite.write(event.tenant))
    for shop in ("a.example", "b.example", "a.example"):
        lite.deliver({"id": 1}, "s", type="orders/paid", tenant=shop)
    assert lite.effects() == ["a.example", "b.example"]
