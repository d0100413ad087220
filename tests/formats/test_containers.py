import pytest

from input_pipeline.formats.containers import escapes


@pytest.mark.parametrize("path", ["", "/x", "\\x", "..", "../x", "a/../../x", "a\\..\\x", "a\0b"])
def test_paths_that_leave_the_folder(path):
    assert escapes(path)


@pytest.mark.parametrize("path", ["x", "./x", "a/b/x", "a..b", "..a/b.."])
def test_paths_that_stay_inside(path):
    assert not escapes(path)
