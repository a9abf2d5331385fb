from runner.distributed.resolvers import Rank
from runner.runs.folder import Run
from runner.worker.hangs import Judge


def test_the_timeout_starts_when_slow_work_ends(tmp_path):
    """Twenty seconds of work that may take long, and then none, with no tick at all."""
    run = Run(tmp_path)
    run.attempt.begin()
    judge = Judge(run, Rank(), timeout_s=8)
    for second in range(1, 40):
        assert judge.due(1)
        judge.consider(
            {"host": "a", "step": 0, "ticks": 0, "idle": second, "activity": "busy", "patient": second <= 20}
        )
        if run.attempt.ending():
            break
    assert second == 28 and run.attempt.ending().error.startswith("hung")
