import pytest

from taxastream.storage.writer import BatchWriter
from tests.support.kafka import create_unique_topic


@pytest.fixture
def topic(kafka_address):
    """A topic of one partition that does not exist yet."""
    return create_unique_topic(kafka_address)


@pytest.fixture
def admin(topic):
    with topic.open_admin() as admin_client:
        yield admin_client


@pytest.fixture
def writer(tmp_path):
    return BatchWriter(tmp_path / "tables")
