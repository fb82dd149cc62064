"""A pytest plugin that runs other folders' tests on cuda:0, for `make test-gpu` and `make test-emulated`."""

import pytest
import stand_in

from trainctl.core.device import using_device


@pytest.fixture(autouse=True)
def everything_on_the_gpu():
    stand_in.install()
    with using_device("cuda"):
        yield
