import pytest
import redis

from webhooks import Window

from ..support.redis_servers import OwnRedis, own_prefix
from ..support.services import REDIS


@pytest.fixture
def prefix():
    with own_prefix() as name:
        yield name


@pytest.fixture
def client():
    with redis.Redis.from_url(REDIS) as made:
        yield made


@pytest.fixture
def window(client, prefix):
    return Window(client, seconds=3600, prefix=prefix)


@pytest.fixture
def own_redis():
    with OwnRedis() as server:
        yield server
