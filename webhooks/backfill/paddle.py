"""https://developer.paddle.com/api-reference/notifications/list-notifications"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from ..model.credentials import handles_secrets
from ..providers.kit.payloads import dig
from ..providers.paddle import Paddle
from .api import Api, Credential, Reply
from .base import EventList, Listed, Wanted, everything
from .paging import Query, Window, pages, query_of, timed


class PaddleNotifications(EventList):
    """The notifications of a Paddle Billing account, from the last 90 days.

    :param api_key: A key with the permission ``notification.read``.
    :param destination: The ID of this endpoint's notification destination, ``ntfset_...``.
        Default: the notifications to every destination.
    :param url: For the sandbox, ``https://sandbox-api.paddle.com``.
    """

    provider = Paddle
    reach = timedelta(days=90)

    @handles_secrets
    def __init__(
        self,
        api_key: Credential,
        *,
        destination: str | None = None,
        url: str = "https://api.paddle.com",
    ) -> None:
        self._api = Api("Paddle", url, api_key, {"Paddle-Version": "1"})
        self._filter = {"notification_setting_id": destination} if destination else {}

    def events(
        self, since: datetime, until: datetime, wanted: Wanted = everything
    ) -> Iterator[Listed]:
        window = Window(since, until)
        start, end = window.bounds()
        query = {"from": start, "to": end, "per_page": 200, "order_by": "id[DESC]", **self._filter}

        def following(reply: Reply) -> Query | None:
            # The last page has a link too.
            if not dig(reply.body, "meta.pagination.has_more"):
                return None
            return {**query, **(query_of(dig(reply.body, "meta.pagination.next")) or {})}

        for page in pages(self._api, "/notifications", query, following):
            for notification, at in timed(self._api, dig(page, "data"), "occurred_at"):
                if at in window:
                    yield Listed(notification.get("payload"), at)
