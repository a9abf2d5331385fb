"""The one way from plans to results, whichever command made the plans and wherever they run."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from runner.api import REPORT_VARIABLE
from runner.config.plan import Plan
from runner.distributed.resolvers import outside_rank
from runner.errors import Refused
from runner.launch import console, forks, halving, local, machine, outside, programs, signals, slurm, summary
from runner.launch.follow import Follower
from runner.runs import state
from runner.runs.claim import Claims
from runner.runs.folder import Result, Run, shown, write_json


class Dispatch:
    """One command's runs: a single one in `root`, or a sweep below it."""

    def __init__(self, root: Path, verbose: bool, summaries: bool = True) -> None:
        console.never_block()
        self.root = root
        self.follower = Follower(root, verbose, summaries)
        self.claims = Claims(root, lambda text: print(text, file=sys.stderr))
        self.runs: list[Run] = []
        self.said_no_gpu = False

    def execute(self, plans: Sequence[Plan]) -> list[Result]:
        """Run or submit the plans. A sweeper calls this once for each batch of its trials."""
        runs = [Run(plan.folder) for plan in plans]
        if place := outside_rank():
            if plans[0].folder != self.root:
                raise Refused(f"{place.launcher} has started the ranks of one run; a sweep must start its own.")
            sys.exit(outside.join(plans[0], place, self.claims, self.follower))
        if scripts := [plan for plan in plans if plan.config.cluster.print_script]:
            slurm.print_scripts(scripts, self.root)
            return []
        for plan in plans:
            self.prepare_for(plan)
        todo = self.claims.claim(plans)
        self.runs += runs
        for plan in (plan for plan in plans if not any(plan is other for other in todo)):
            self.follower.say(summary.done_already(Run(plan.folder)))
            if plan.config.tracker and "command" not in plan.about:  # which may have been out of reach
                programs.start_tracker(Run(plan.folder))()
        try:
            if plans[0].config.sweep.halving and plans[0].folder != self.root:
                self._halve(dict(zip(runs, plans, strict=True)))
            else:
                self._start(todo)
        finally:
            self.follower.close()
        return state.states(runs)

    def _start(self, plans: Sequence[Plan], then_judge: bool = False) -> None:
        submitted = [plan for plan in plans if plan.config.cluster.kind == "slurm"]
        slurm.submit(submitted, self.root, self.follower, then_judge)
        local.run_all([plan for plan in plans if plan.config.cluster.kind == "local"], self.follower)
        slurm.follow([Run(plan.folder) for plan in submitted if plan.config.cluster.wait], self.root, self.follower)

    def _halve(self, plans: dict[Run, Plan]) -> None:
        config = next(iter(plans.values())).config
        while not signals.received and (due := halving.advance(list(plans), config.sweep)):
            self.follower.say(f"halving: {len(due)} of the {len(plans)} runs are due in this round")
            self._start([plans[run] for run in due], then_judge=True)
            if config.cluster.kind == "slurm":  # where a job starts each later round
                break

    def close(self, ranking: bool = True) -> int:
        """Say how a sweep went, and give the exit status."""
        programs.wait_for_trackers()
        results = state.states(self.runs)
        sweep = self.runs != [Run(self.root)]
        if report_file := os.environ.get(REPORT_VARIABLE):
            reports = [result | {"out": str(run.path)} for run, result in zip(self.runs, results, strict=True)]
            write_json(Path(report_file), reports if sweep else reports[0])
        if sweep and ranking and results and not any(result["alive"] for result in results):
            self.follower.say(f"\n{summary.ranking(self.runs, results)}")
            if any(result["status"] not in ("completed", "pruned") for result in results):
                self.follower.say(f"To go on with the unfinished runs: python -m runner resume {shown(self.root)}")
        return summary.exit_status([result for result in results if not result["alive"]])

    def prepare_for(self, plan: Plan) -> None:
        """Refuse what cannot start here. For what can, torch's import begins while the rest is checked."""
        config, strategy = plan.config, plan.config.strategy["_target_"]
        usual = config.cluster.kind == "local" and config.backend != "mpi" and strategy == forks.USUAL_STRATEGY
        if not usual or config.imports or config.env:  # which may have set variables that torch reads as it is imported
            forks.drop_guess()
        if config.cluster.kind == "slurm":
            slurm.check(self.root)
            return
        topology = machine.demand(config).topology
        if topology.backend != "mpi" and not config.env and not Run(plan.folder).exists:
            forks.warm_up(strategy)
        if (config.device, topology.device) == ("auto", "cpu") and not self.said_no_gpu:
            self.said_no_gpu = True
            print(summary.NO_GPU, file=sys.stderr)
