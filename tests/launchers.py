"""The mpiexec that tests start ranks with: that of $MPIEXEC, or else this environment's."""

import os
import shutil
import sys
from pathlib import Path

MPIEXEC = shutil.which(
    os.environ.get("MPIEXEC", "mpiexec"), path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)
