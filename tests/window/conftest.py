import pytest
import redis

from ..support.redis_servers import OwnRedis
from ..support.services import REDIS


@pytest.fixture
def client():
    with redis.Redis.from_url(REDIS) as made:
        yield made


@pytest.fixture
def own_redis():
    with OwnRedis() as server:
        yield server
