"""Here cuda:0 is the emulator, unless the tests are run by `make test-gpu`."""

import pytest
import stand_in

from trainctl.backend.cuda import driver
from trainctl.core.device import using_device


@pytest.fixture(autouse=True)
def any_gpu():
    return stand_in.install()


@pytest.fixture
def emulator(any_gpu):
    return any_gpu or pytest.skip("looks inside the emulator")


@pytest.fixture
def on_gpu():
    with using_device("cuda"):
        yield


@pytest.fixture
def other_driver(monkeypatch):
    """A function that puts another library in the driver's place, as cuda:0."""

    def use(library):
        monkeypatch.setattr(driver, "library", library)
        driver.open_gpu.cache_clear()

    yield use
    driver.open_gpu.cache_clear()
