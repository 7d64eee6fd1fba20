"""One rank of `train_all`: importing torch dominates a launch, so one launch serves many cases."""

import sys
from pathlib import Path

from runner.base.errors import RunError
from runner.parallel.launch import serve


def run_jobs(jobs, rendezvous, signals):
    from runner.jobs.dispatch import run_on_rank
    from runner.parallel.cluster import join_cluster

    cluster, results = join_cluster(rendezvous), []
    for job in jobs:
        try:
            results.append(run_on_rank(job, cluster, signals))
        except RunError as error:
            results.append({"exit_status": error.exit_status, "message": str(error)})
    cluster.leave()
    return results


if __name__ == "__main__":
    sys.exit(serve(Path(sys.argv[1]), run_jobs))
