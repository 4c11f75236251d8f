import pytest

from tests.gateway.served import served_gateway


@pytest.fixture
async def gateway():
    async with served_gateway() as gateway:
        yield gateway
