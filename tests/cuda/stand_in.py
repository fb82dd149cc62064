"""Puts the emulator in the driver's place, unless TRAINCTL_TEST_GPU=1. Run as a program, it is `trainctl` with that."""

import functools
import os

from trainctl.backend.cuda import driver


@functools.cache
def install():
    """Returns the emulator, or None on hardware."""
    if os.environ.get("TRAINCTL_TEST_GPU") == "1":
        return None
    from emulator import Emulator

    emulator = Emulator()
    driver.library = lambda: emulator
    return emulator


if __name__ == "__main__":
    from trainctl.cli.main import run

    install()
    run()
