"""The entry point of each `py_test`: run as a script, a test file would check nothing and pass."""

import sys

import pytest

if __name__ == "__main__":
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
