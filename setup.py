"""Adds a step to building: the common networks' kernels are compiled, for this CPU. The rest is in pyproject.toml."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HERE = Path(__file__).resolve().parent


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        root = HERE if self.editable_mode else Path(self.build_lib).resolve()
        if not self.editable_mode:  # an earlier build may have left some
            shutil.rmtree(root / "trainctl/backend/cpu/compiled", ignore_errors=True)
        with tempfile.TemporaryDirectory() as cache:
            paths = os.pathsep.join([str(root), *filter(None, [os.environ.get("PYTHONPATH")])])  # pip's come second
            settings = {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1", "TRAINCTL_CACHE_DIR": cache}
            command = [sys.executable, "-P", "-m", "trainctl", "compile", "--only-this-cpu"]
            if subprocess.run(command, env=os.environ | settings).returncode:
                logging.warning("The kernels could not be compiled now, so each will be when it is first used.")


dependencies = tomllib.loads((HERE / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
setup(cmdclass={"build_py": BuildWithKernels}, setup_requires=dependencies)
