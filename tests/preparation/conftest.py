from tests.storage.conftest import server  # noqa: F401
from tests.storage.s3_server import s3, s3_endpoint  # noqa: F401
