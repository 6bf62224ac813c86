"""Where a run's time went: the `timing` of its report."""

from dataclasses import dataclass

from moetune.tuner.jobs import DryRun, Job, Measure


@dataclass
class Costs:
    """Compiling overlaps with the rest, and GPUs with each other."""

    startup_s: float = 0.0
    search_s: float = 0.0
    finals_s: float = 0.0
    total_s: float = 0.0
    compile_workers: int = 0
    kernels_compiled: int = 0
    kernels_cached: int = 0
    compile_cpu_s: float = 0.0
    cache_misses: int = 0  # kernels that a measurer had to compile itself
    plans: int = 0  # configs that had a dry run
    planning_s: float = 0.0
    measuring_s: float = 0.0
    retiming_s: float = 0.0
    restarts: int = 0
    proposing_s: float = 0.0
    committing_s: float = 0.0

    def add_job(self, job: Job, seconds: float, cache_misses: int) -> None:
        self.cache_misses += cache_misses
        if isinstance(job, DryRun):
            self.plans += len(job.configs)
            self.planning_s += seconds
        elif isinstance(job, Measure):
            self.measuring_s += seconds
        else:
            self.retiming_s += seconds
