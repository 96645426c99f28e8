import pytest

from support.hub import hub_with_client


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_with_client(monkeypatch, tmp_path) as server:
        yield server
