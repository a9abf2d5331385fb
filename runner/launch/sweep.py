"""Sweeps: Hydra's sweeper picks the overrides, and our launcher runs each batch of them."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, flag_override

from runner.config import frozen, hydra_keys, masking
from runner.config.compose import Composer, parse
from runner.config.limits import MAX_RUNS, too_many_runs
from runner.config.plan import Plan, make_plan, output_folder
from runner.errors import Refused
from runner.launch import signals
from runner.launch.dispatch import Dispatch


class Sweep:
    """Stands in for Hydra's config loader and task function, so that each run is composed once."""

    def __init__(self, composer: Composer, master: DictConfig, summaries: bool = True) -> None:
        self.composer = composer
        self.shared = hydra_keys.as_typed(master, "hydra")
        self.settings: Any = OmegaConf.to_container(master.hydra.sweeper)
        self.is_grid = master.hydra.sweeper._target_.endswith(".BasicSweeper")
        self.varied = self._varied_keys(hydra_keys.as_typed(master, "task"))
        self.dispatch = Dispatch(output_folder(master, sweep=True), master.verbose is not False, summaries)
        self.folders: set[Path] = set()
        self.secrets: dict[str, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.composer.loader, name)

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> None:
        """A sweeper calls this to check a batch and drops the result. `__call__` checks it more fully."""

    def __call__(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        plans = [self._plan(list(overrides), first + index) for index, overrides in enumerate(batch)]
        results = self.dispatch.execute(plans)
        if signals.received or not results:
            raise SweepOver
        returns = []
        for plan, overrides, result in zip(plans, batch, results, strict=True):
            # A failed run scores worst, so that the search goes on. The exit status tells of it.
            worst = math.inf if plan.config.objective_mode == "min" else -math.inf
            job = JobReturn(overrides=list(overrides), status=JobStatus.COMPLETED)
            job.return_value = (
                result["best"]["value"] if result["status"] == "completed" and result.get("best") else worst
            )
            returns.append(job)
        if not self.is_grid and any(result["status"] == "cancelled" for result in results):
            raise SweepOver
        return returns

    def _plan(self, overrides: list[str], number: int) -> Plan:
        composed = self.composer.compose_alike([*self.shared, *overrides], self.varied)
        composed.hydra.job.num, composed.hydra.job.id = number, str(number)
        composed.hydra.sweep.dir = frozen.escape(self.dispatch.root)
        HydraConfig.instance().set_config(composed)
        folder = self.dispatch.root / str(composed.hydra.sweep.subdir)
        if folder in self.folders or folder == self.dispatch.root:
            raise Refused(f"hydra.sweep.subdir gives two runs the folder {folder}.")
        self.folders.add(folder)
        plan = make_plan(composed, folder, [*self.shared, *overrides])
        values = dict(text.lstrip("+").partition("=")[::2] for text in overrides)
        plan.about["varied"] = {key: self._shown(key, values[key]) for key in self.varied if key in values}
        if not self.is_grid:
            self._check_search(plan)
        if not plan.config.cluster.print_script:
            self.dispatch.prepare_for(plan)
        return plan

    def _shown(self, key: str, value: str) -> str:
        """Secrets are numbered, so that their runs can still be told apart."""
        masked: str = masking.masked(value, key)
        return value if masked == value else f"{masked}{self.secrets.setdefault(value, len(self.secrets))}"

    def _varied_keys(self, overrides: list[str]) -> list[str]:
        listed = [f"{key}={value}" for key, value in (self.settings.get("params") or {}).items()]
        last = {override.key_or_group: override for override in parse(listed + overrides)}
        varied = {key: override for key, override in last.items() if override.is_sweep_override()}
        if "out" in varied:
            raise Refused("out is the parent of a sweep's runs, and cannot vary. See hydra.sweep.subdir.")
        runs = 1
        for override in varied.values():
            if self.is_grid and override.is_discrete_sweep():
                runs *= sum(1 for _ in zip(override.sweep_iterator(), range(MAX_RUNS + 1), strict=False))
        if max(runs, self.settings.get("n_trials", 0)) > MAX_RUNS:
            raise too_many_runs()
        return list(varied)

    def _check_search(self, plan: Plan) -> None:
        direction = self.settings.get("direction")
        direction = getattr(direction, "name", direction)
        if direction and not str(direction).startswith(plan.config.objective_mode):
            wanted = f"hydra.sweeper.direction={plan.config.objective_mode}imize"
            raise Refused(
                f"objective_mode={plan.config.objective_mode}, but the sweeper would {direction}. Set {wanted}."
            )
        if plan.config.sweep.halving:
            raise Refused(
                "sweep.halving needs all runs at once, as in a grid. This sweeper proposes them one after another."
            )
        if not plan.config.cluster.wait:
            raise Refused("cluster.wait=false: a search needs each trial's result to choose the next.")


class SweepOver(Exception):
    """Leaves the sweeper's loop early."""


def sweep(composer: Composer, master: DictConfig) -> int:
    job: Any = Sweep(composer, master)
    context = HydraContext(config_loader=job, callbacks=None)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as scratch, flag_override(master, ["struct", "readonly"], False):
        with flag_override(master.hydra, "readonly", False):
            # The grid sweeper would write its config over that of the sweep which is in the folder.
            master.hydra.sweep.dir = frozen.escape(scratch if job.is_grid else job.dispatch.root)
            master.hydra.launcher = None
            master.hydra.launcher = {"_target_": hydra_keys.OURS}
        try:
            sweeper = Plugins.instance().instantiate_sweeper(config=master, hydra_context=context, task_function=job)
            sweeper.sweep(arguments=hydra_keys.as_typed(master, "task"))
        except SweepOver:
            pass
        except HydraException as error:
            raise Refused(str(error)) from None
    return int(job.dispatch.close())
