"""What `auto` means for a job: a GPU, if the job is large enough to gain and one can take it. Sizes alone decide."""

from typing import NamedTuple

from trainctl.core.device import AUTO, CPU, requested_device
from trainctl.core.errors import TrainctlError

# In multiply-adds. A few cores take some seconds for the first, which repays starting a GPU; and for the second, about
# as long as a GPU takes to start a batch's kernels.
_LEAST_WORK, _LEAST_IN_A_BATCH = 3e11, 1e7
_WORK_OF_A_TRIP = 2000  # for each weight whose gradient must visit the host


class Job(NamedTuple):
    """Work is counted in multiply-adds."""

    work: float
    batch_work: float
    size: int  # bytes on the GPU, without the data
    weights_on_the_host: int = 0  # that the CPU updates after each batch


class Choice(NamedTuple):
    device: str
    reason: str = ""  # unless it was asked for


def usable_gpu(name: str, local_rank: int = 0) -> str:
    """Plain `cuda` gives the ranks on a host its GPUs in turn. If that one cannot be used, the error says why."""
    from trainctl.backend.cuda.driver import open_gpu

    if name == "cuda":
        name = f"cuda:{local_rank % open_gpu('cuda:0').count if local_rank else 0}"
    return open_gpu(name).name


def choose_device(name: str, job: Job, local_rank: int = 0) -> Choice:
    if (name := requested_device(name)) != AUTO:
        return Choice(CPU if name == CPU else usable_gpu(name, local_rank))
    if job.work < _LEAST_WORK or job.batch_work < max(_LEAST_IN_A_BATCH, _WORK_OF_A_TRIP * job.weights_on_the_host):
        return Choice(CPU, f"{'the job' if job.work < _LEAST_WORK else 'a batch'} is too small to gain from a GPU")
    try:
        device = usable_gpu("cuda", local_rank)
        from trainctl.backend.cuda.compiler import require_fit

        require_fit(device, job.size)
    except TrainctlError as problem:
        return Choice(CPU, str(problem).partition(". ")[0])
    return Choice(device, "the job is large enough to gain")
