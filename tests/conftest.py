import os
import pathlib
import tempfile

# Set before any library is imported: several look for cloud credentials or accelerators.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    JAX_NUM_CPU_DEVICES="4",
    JAX_PLATFORMS="cpu",
    NO_GCE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
)
_CACHE = tempfile.TemporaryDirectory(prefix="input_pipeline_tests_", ignore_cleanup_errors=True)
os.environ["INPUT_PIPELINE_CACHE"] = _CACHE.name

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real speech and photographs, which is no part of the repository."""
    default = pathlib.Path(__file__).parents[2] / "shared" / "data"
    folder = pathlib.Path(os.environ.get("INPUT_PIPELINE_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no real data: set INPUT_PIPELINE_TEST_DATA")
    return folder
