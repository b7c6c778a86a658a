"""pytest on the simulated device: python -m tests.support.simulated_cuda tests/cuda -k sac"""

import sys

import pytest

from tests.support.simulated_cuda import install

install()
sys.exit(pytest.main(["--override-ini=python_files=cases_*.py", *sys.argv[1:]]))
