"""What the environment says of the launcher that started this process.

Variables are inherited, so those of an outer launcher, which is usually srun, may still be there. The innermost counts.
"""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    size: int | None  # PMIx does not tell it
    rank: int


def find_launch(expects_one: bool = False) -> Launch | None:
    """None for a process that was started by itself."""
    for library in ("OMPI", "MV2"):  # Open MPI's launcher, and MVAPICH's
        if size := _number(f"{library}_COMM_WORLD_SIZE"):
            return Launch(size, _number(f"{library}_COMM_WORLD_RANK"))
    is_hydra = "MPI_LOCALNRANKS" in os.environ  # MPICH's and Intel's launcher; srun sets PMI_SIZE too
    if not is_hydra and not expects_one and _is_in_shell_of_srun():
        return None
    if (size := _number("PMI_SIZE")) > 1 or (size and is_hydra):
        return Launch(size, _number("PMI_RANK"))
    if size := _number("SLURM_STEP_NUM_TASKS"):  # which sbatch alone does not set
        return Launch(size, _number("SLURM_PROCID"))
    return Launch(None, _number("PMIX_RANK")) if "PMIX_RANK" in os.environ else None


def allotted_cpus() -> int | None:
    """How many of this host's CPUs a Slurm job was given."""
    return _number("SLURM_CPUS_ON_NODE") or None


def _is_in_shell_of_srun() -> bool:
    """`srun --pty bash`, whose other tasks never call MPI. What a later srun starts from there has no terminal."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
