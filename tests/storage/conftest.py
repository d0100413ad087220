import pytest

from input_pipeline.storage import remote
from tests.storage import http_server
from tests.storage.s3_server import forget_cloud_settings, s3, s3_endpoint  # noqa: F401


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A scriptable web server, with no cloud settings in sight and brief back-offs."""
    forget_cloud_settings(monkeypatch, tmp_path)
    monkeypatch.setattr(remote, "RETRY_DELAYS_S", (0.001,) * 3)
    with http_server.serve() as running:
        yield running
