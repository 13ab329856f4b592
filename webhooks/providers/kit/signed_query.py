"""For providers that sign part of the URL's query, but not its host or path."""

from .base import Provider


class QuerySigned(Provider):
    """A refused request is kept with its query, and the log does not suggest setting the URL."""

    signature_covers_url = True
