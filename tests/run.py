"""The entry point of Bazel's test target."""

import sys

import pytest

if __name__ == "__main__":
    sys.exit(pytest.main(["-m", "not extra", *sys.argv[1:]]))
