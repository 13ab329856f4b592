"""Each vendor's list of events, as its specification shapes it, for `responses` to serve."""

import json
from base64 import b64encode
from datetime import UTC, datetime, timedelta

from webhooks import backfill
from webhooks.providers import Delivery

from ..support.servers import ROOT

KEY = "key_0123456789abcdef"
NOON = datetime(2026, 12, 11, 12, tzinfo=UTC)
SINCE, UNTIL = NOON, NOON + timedelta(hours=1)
START, END = "2026-12-11T11:59:59Z", "2026-12-11T13:00:01Z"


def at(minute):
    return NOON + timedelta(minutes=minute)


def iso(minute):
    return f"{at(minute):%Y-%m-%dT%H:%M:%S}.000Z"


def sample(name, **fields):
    return json.loads((ROOT / f"samples/events/{name}.json").read_text()) | fields


class Vendor:
    """An event is named by its minute after noon. A cursor is the minute that a page ends on."""

    method = "GET"
    scheme, token = "Bearer", KEY

    def __init__(self, mock):
        self.mock = mock

    def item(self, minute):
        return self.event(minute)

    def delivery(self, minute):
        return Delivery(json.dumps(self.event(minute)).encode())

    def headers(self, cursor, host):
        return {}

    def answer(self, **response):
        self.mock.add(self.method, self.url + self.path, **response)

    def serve(self, minutes, cursor=None, host=None):
        host = host or self.url
        page = self.page([self.item(minute) for minute in minutes], cursor, host)
        self.answer(body=self.text(page), headers=self.headers(cursor, host))

    def text(self, body):
        return json.dumps(body).replace('"a price"', "10.50")

    def requests(self):
        sent = [call.request for call in self.mock.calls]
        return [it for it in sent if it.url.partition("?")[0] == self.url + self.path]

    def queries(self):
        return [json.loads(it.body) if it.body else it.params for it in self.requests()]


class Stripe(Vendor):
    url, path = "https://api.stripe.com", "/v1/events"
    query = {"created[gte]": "1796990400", "created[lte]": "1796994000", "limit": "100"}
    next_query = query | {"starting_after": "evt_2"}

    def client(self, key=KEY, **options):
        return backfill.StripeEvents(key, **options)

    def event(self, minute):
        created = int(at(minute).timestamp())
        return sample("stripe", id=f"evt_{minute}", created=created, price="a price")

    def page(self, items, cursor, host):
        return {"object": "list", "url": self.path, "has_more": bool(cursor), "data": items}


class StripeThin(Vendor):
    url, path = "https://api.stripe.com", "/v2/core/events"
    query = {"created[gte]": START, "created[lte]": END, "limit": "100"}
    next_query = {"page": "2"}

    def client(self, key=KEY, **options):
        return backfill.StripeEvents(key, thin=True, **options)

    def event(self, minute):
        return {
            "id": f"evt_{minute}",
            "object": "v2.core.event",
            "type": "v2.core.account.updated",
            "created": iso(minute),
            "related_object": {"id": "acct_1", "type": "v2.core.account"},
            "price": "a price",
        }

    def item(self, minute):
        return self.event(minute) | {"data": {}, "changes": {}, "snapshot_event": "evt_twin"}

    def page(self, items, cursor, host):
        link = f"{host.removeprefix(self.url)}{self.path}?page={cursor}"
        return {"data": items, "next_page_url": cursor and link, "previous_page_url": None}


class Chargebee(Vendor):
    url, path = "https://acme-test.chargebee.com", "/api/v2/events"
    query = {
        "occurred_at[between]": "[1796990399,1796994001]",
        "sort_by[desc]": "occurred_at",
        "limit": "100",
    }
    next_query = query | {"offset": '["2","7"]'}
    scheme, token = "Basic", b64encode(f"{KEY}:".encode()).decode()

    def client(self, key=KEY, site="acme-test", **options):
        return backfill.ChargebeeEvents(key, site=site, **options)

    def event(self, minute):
        occurred_at = int(at(minute).timestamp())
        return sample("chargebee", id=f"ev_{minute}", occurred_at=occurred_at, price="a price")

    def item(self, minute):
        return {"event": self.event(minute)}

    def page(self, items, cursor, host):
        return {"list": items} | ({"next_offset": f'["{cursor}","7"]'} if cursor else {})


class GitHub(Vendor):
    url, path = "https://api.github.com", "/repos/example/shop/hooks/7/deliveries"
    query = {"per_page": "100"}
    next_query = query | {"cursor": "v1_2"}

    def client(self, key=KEY, **options):
        return backfill.GitHubDeliveries(key, repo="example/shop", hook_id=7, **options)

    def event(self, minute):
        return sample("github", price="a price")

    def delivery(self, minute):
        names = {"X-GitHub-Delivery": f"guid-{minute}", "X-GitHub-Event": "issues"}
        headers = names | {"X-GitHub-Hook-ID": "7"}
        return super().delivery(minute).with_headers(headers)

    def item(self, minute):
        row = {"id": 1000 + minute, "guid": f"guid-{minute}", "delivered_at": iso(minute)}
        row |= {"event": "issues", "action": "opened", "redelivery": False, "status_code": 502}
        request = {"headers": dict(self.delivery(minute).headers), "payload": self.event(minute)}
        self.mock.get(f"{self.url}{self.path}/{row['id']}", self.text(row | {"request": request}))
        return row

    def page(self, items, cursor, host):
        return items

    def headers(self, cursor, host):
        link = f'<{host}{self.path}?per_page=100&cursor=v1_{cursor}>; rel="next"'
        return {"Link": link} if cursor else {}


class Paddle(Vendor):
    url, path = "https://api.paddle.com", "/notifications"
    query = {"from": START, "to": END, "per_page": "200", "order_by": "id[DESC]"}
    next_query = query | {"after": "ntf_2"}

    def client(self, key=KEY, **options):
        return backfill.PaddleNotifications(key, **options)

    def event(self, minute):
        return sample("paddle", event_id=f"evt_{minute}", occurred_at=iso(minute), price="a price")

    def item(self, minute):
        notification = {"id": f"ntf_{minute}", "status": "failed", "occurred_at": iso(minute)}
        return notification | {"payload": self.event(minute)}

    def page(self, items, cursor, host):
        pagination = {"next": f"{host}{self.path}?after=ntf_{cursor}", "has_more": bool(cursor)}
        return {"data": items, "meta": {"pagination": pagination}}


class GoCardless(Vendor):
    url, path = "https://api.gocardless.com", "/events"
    query = {"created_at[gte]": START, "created_at[lte]": END, "limit": "500"}
    next_query = query | {"after": "EV2"}

    def client(self, key=KEY, **options):
        return backfill.GoCardlessEvents(key, **options)

    def event(self, minute):
        return {"events": [self.item(minute)]}

    def item(self, minute):
        fields = {"id": f"EV{minute}", "created_at": iso(minute), "price": "a price"}
        return sample("gocardless")["events"][0] | fields

    def page(self, items, cursor, host):
        cursors = {"before": None, "after": cursor and f"EV{cursor}"}
        return {"events": items, "meta": {"cursors": cursors, "limit": 500}}


class PayPal(Vendor):
    url, path = "https://api-m.paypal.com", "/v1/notifications/webhooks-events"
    query = {"start_time": START, "end_time": END, "page_size": "100"}
    next_query = {"move_to": "next", "index_id": "WH-2"}
    token = "token_0123456789abcdef"
    login = b64encode(f"client:{KEY}".encode()).decode()

    def client(self, key=KEY, expires_in=32400, **options):
        grant = {"access_token": self.token, "token_type": "Bearer", "expires_in": expires_in}
        self.mock.post(f"{self.url}/v1/oauth2/token", json=grant)
        return backfill.PayPalEvents("client", key, **options)

    def event(self, minute):
        return sample("paypal", id=f"WH-{minute}", create_time=iso(minute), price="a price")

    def page(self, items, cursor, host):
        host = host.replace("api-m.", "api.")
        link = {"href": f"{host}{self.path}?move_to=next&index_id=WH-{cursor}", "rel": "next"}
        links = [{"href": f"{host}{self.path}?move_to=previous", "rel": "previous"}]
        return {"events": items, "count": len(items), "links": [*links, link] if cursor else links}


class Square(Vendor):
    method, url, path = "POST", "https://connect.squareup.com", "/v2/events"
    query = {
        "query": {
            "filter": {"created_at": {"start_at": START, "end_at": END}},
            "sort": {"field": "DEFAULT", "order": "DESC"},
        },
        "limit": 100,
    }
    next_query = query | {"cursor": "2"}

    def client(self, key=KEY, **options):
        return backfill.SquareEvents(key, **options)

    def event(self, minute):
        return sample("square", event_id=f"id-{minute}", created_at=iso(minute), price="a price")

    def page(self, items, cursor, host):
        fields = {"events": items, "cursor": cursor and str(cursor)}
        return {name: value for name, value in fields.items() if value}


VENDORS = [Stripe, StripeThin, Chargebee, GitHub, Paddle, GoCardless, PayPal, Square]
