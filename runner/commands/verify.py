"""`verify [overrides]`: train the user's experiment for a few steps in several ways that must agree, and compare."""

import json
import math
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.commands.options import composer_and_overrides
from runner.config import checks, frozen, primary
from runner.config.plan import Plan, check_single, make_plan, scratch_folder
from runner.errors import Refused
from runner.launch import machine, signals, slurm
from runner.launch.dispatch import Dispatch
from runner.runs.folder import Run, shown

STEPS = 6
EVERY_TRIAL: dict[str, Any] = {
    "log.every_steps": 1,
    "log.profile_steps": None,
    "eval.batches": 2,
    "eval.every_steps": 10**9,
    "eval.final": None,
    "data.test": None,
    "train.patience": None,
    "checkpoint.every_steps": None,
    "checkpoint.keep_every_steps": None,
    "cluster.wait": True,
    "sweep.runs_per_gpu": 1,
    "sweep.halving": None,
    "sweep.first_step": 1,
    "compile": False,
    "tracker": {},
}
CAUSES = {
    "cut": (
        "The loss is not a mean over single samples. If it is a mean over other items, or weighted, return their "
        "number or total weight as `count`. If it couples samples, as a contrastive or load-balancing term does, "
        "compute it on runner.gather(...). Or the task carries something from pass to pass: keep a hidden state for "
        "each sequence, and use runner.progress().step for a counter."
    ),
    "topology": (
        "Something depends on the rank, the worker or their number. Look for runner.world() and torch.distributed in "
        "your code, for a dataset that remembers what it has read, and for buffers that the forward pass updates."
    ),
    "resume": (
        "Something keeps state that no checkpoint holds. Give the task, hook, sampler, dataset or scheduler a "
        "state_dict and load_state_dict; keep a model's state in buffers, and an optimizer's in self.state. "
        "For the step, use runner.progress().step. Random numbers must come from a generator that the runner seeds."
    ),
}


@dataclass
class Tolerance:
    """Relative. Rounding stays well below these, and a ReLU that it tips over moves too few numbers to count."""

    loss: float
    gradient: float
    weight: float
    metric: float


EXACT = Tolerance(1e-7, 1e-6, 1e-6, 1e-7)
FULL = Tolerance(1e-4, 1e-2, 0.2, 2e-2)
HALF = Tolerance(2e-2, 0.25, 0.6, math.inf)


def main(arguments: list[str]) -> int:
    composer, typed = composer_and_overrides(arguments)
    check_single(typed)
    composed = composer.compose(typed)
    asked = make_plan(composed, scratch_folder(composed, "verify"), typed)
    if asked.config.cluster.print_script:
        raise Refused("verify needs the results of its runs: leave cluster.print_script out.")
    trials = Trials(asked)
    verdicts = list(trials.compare())
    status = 128 + signals.received[0] if signals.received else int(not all(verdicts) or not verdicts)
    if status:
        print(f"The runs are in {shown(asked.folder)}.")
    else:
        shutil.rmtree(asked.folder, ignore_errors=True)
    return status


class Trials:
    def __init__(self, asked: Plan) -> None:
        self.asked, config = asked, asked.config
        self.topology = (
            machine.demand(config).topology if config.cluster.kind == "local" else slurm.slurm_topology(config)
        )
        self.dispatch = Dispatch(asked.folder, verbose=False, summaries=False)
        self.changes = EVERY_TRIAL | _shortened(asked)

    def compare(self) -> Iterator[bool]:
        """Says how each comparison went, as soon as it is known."""
        config, topology = self.asked.config, self.topology
        share = -(-config.train.batch_size // topology.size)
        if isinstance(config.train.micro_batch_size, int):
            share = min(share, config.train.micro_batch_size)
        neutral = {"sync_batchnorm": False, "callbacks": {}}
        alone = (
            neutral | self._resized(1, 1) | {"strategy": primary.shipped_option("strategy", "ddp"), "train.workers": 0}
        )
        whole = self.plan("whole", "neutral", alone | {"train.micro_batch_size": "auto"})
        spread, unbroken, stopped = (
            self.plan("spread", "neutral", neutral),
            self.plan("unbroken", "as is", {}),
            self.plan("stopped", "as is", {}),
        )
        stopped.pause = {"divisor": 2}
        self.dispatch.execute([whole, spread, unbroken, stopped])
        reference = "one process"
        if _ran_out_of_memory(whole) and topology.size > 1 and not signals.received:
            nodes, per_node = topology.nodes, topology.size // topology.nodes
            fewer = (nodes - 1, per_node) if nodes > 1 else (1, per_node - 1)
            alone, reference = neutral | self._resized(*fewer), f"{math.prod(fewer)} ranks"
            print(f"The model does not fit one device, so {reference} stand in for one process.")
            whole = self.plan("fewer", "neutral", alone | {"train.micro_batch_size": "auto"})
            self.dispatch.execute([whole])
        if any(
            Run(plan.folder).result()["status"] not in ("completed", "paused")
            for plan in (whole, spread, unbroken, stopped)
        ):
            return
        stopped.pause, most = None, -(-share // 3) if share > 1 else 1
        gathers = _records(whole)[-1]["gathers"]
        cut = self.plan("cut", "neutral", alone | {"train.micro_batch_size": most})
        self.dispatch.execute([stopped] if gathers else [stopped, cut])
        cuts_alike = True
        if gathers:
            print("not compared  a batch taken whole and cut up: runner.gather needs it whole")
        else:
            yield (cuts_alike := self.report(f"a batch taken whole and in passes of {most}", whole, cut, CAUSES["cut"]))
        hardware = topology.describe(config).partition(": ")[2]
        yield self.report(f"{reference} and {hardware}", whole, spread, CAUSES["topology" if cuts_alike else "cut"])
        yield self.report("an unbroken run and one that is stopped and resumed", unbroken, stopped, CAUSES["resume"])

    def plan(self, name: str, record: str, changes: dict[str, Any]) -> Plan:
        folder = self.asked.folder / name
        values = frozen.changed(
            self.asked.frozen, self.changes | changes | {"out": frozen.escape(folder), "verbose": False}
        )
        return Plan(
            folder,
            values,
            frozen.load(values),
            self.asked.overrides,
            self.asked.about | {"record": record},
            self.asked.hydra,
        )

    def report(self, what: str, one: Plan, other: Plan, cause: str) -> bool:
        if Run(other.folder).result()["status"] != "completed":
            print(f"FAILED        {what}")
            return False
        first = _records(one)
        tolerance = HALF if one.config.precision != "fp32" or first[0]["half"] else FULL
        if one.about["record"] == "as is" and self.topology.device == "cpu":
            tolerance = EXACT
        difference = next(_differences(one, other, tolerance), None)
        if difference and first[-1]["drew"]:
            print(f"not compared  {what}: the task or the collator draws random numbers, which depend on the cut")
            return True
        print(f"DIFFERENT     {what}: {difference}\n  {cause}" if difference else f"same          {what}")
        return not difference

    def _resized(self, nodes: int, per_node: int) -> dict[str, Any]:
        gpus, backend = self.asked.config.gpus, "gloo" if isinstance(self.asked.config.gpus, list) else "auto"
        return {
            "nodes": nodes,
            "gpus": gpus[:per_node] if isinstance(gpus, list) else per_node,
            "backend": backend,
            "device": "cpu" if self.topology.device == "cpu" else "auto",
        }


def _shortened(asked: Plan) -> dict[str, Any]:
    """A few steps, with the steps at which phases begin and end moved into them."""
    phases = {name: dict(given or {}) for name, given in asked.frozen["phases"].items()}
    configs = asked.config.phase_configs()
    borders = sorted({0, *(step for each in configs.values() for step in (each.from_step, each.until_step or 0))})
    for name, given in phases.items():
        given |= {
            key: 2 * borders.index(step) for key in ("from_step", "until_step") if (step := getattr(configs[name], key))
        }
    moved = {"phases": phases, "train.steps": (steps := max(STEPS, 2 * len(borders)))}
    config = frozen.load(frozen.changed(asked.frozen, moved))
    works = not checks.uncovered_step(config, steps) and all(
        each.steps(2**62) for each in config.phase_configs().values()
    )
    return moved if works else {"train.steps": STEPS}


def _ran_out_of_memory(plan: Plan) -> bool:
    error = Run(plan.folder).result()["error"] or ""
    return "Memory ran out" in error or "out-of-memory killer" in error


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def _records(plan: Plan) -> list[dict[str, Any]]:
    """A run that had to start again has recorded some steps twice."""
    return list({record["step"]: record for record in _lines(plan.folder / "record.jsonl")}.values())


def _differences(one: Plan, other: Plan, tolerance: Tolerance) -> Iterator[str]:
    logged = [_lines(plan.folder / "metrics.jsonl") for plan in (one, other)]
    records = _records(one), _records(other)
    first, significant = records[0][0]["first"], set[str]()
    for ours, theirs in zip(*records, strict=False):
        step, gradients = ours["step"], ours["gradient"]
        # A gradient that is zero in truth is all rounding, and Adam turns that into whole steps.
        floor = 1e-2 * _size([size for each in gradients.values() if (size := _size(each))]) * (tolerance is not EXACT)
        significant |= {name for name, values in gradients.items() if _size(values) > floor}
        for name in gradients | theirs["gradient"]:
            values, others = (each["gradient"].get(name) for each in (ours, theirs))
            values, others = values or [0.0] * len(others), others or [0.0] * len(values)
            if (gap := _gap(values, others)) > tolerance.gradient * (size := max(_size(values), _size(others), floor)):
                yield f"the gradient of {name} differs by {gap / size:.2%} in step {step}."
        if ours["closure"] and tolerance is not EXACT:  # a line search magnifies rounding
            return
        for kind in ("weight", "buffer"):
            for name, values in ours[kind].items():
                moved = _size([a - b for a, b in zip(values, first.get(name, values), strict=False)])
                is_noise = name in gradients and name not in significant
                allowed = tolerance.weight * moved + (
                    tolerance.loss if kind == "buffer" else 1e-6 * (tolerance is not EXACT)
                ) * _size(values)
                if not is_noise and _gap(values, theirs[kind].get(name, [])) > allowed:
                    yield f"the {kind} {name} differs after step {step}."
        mine, yours = ({k: v for line in lines if line["step"] == step for k, v in line.items()} for lines in logged)
        for name, value in mine.items():
            is_loss = name.endswith("/loss")
            if name.startswith("val/") or is_loss:
                allowed = tolerance.loss if is_loss else tolerance.metric
                if None not in (value, yours.get(name)) and abs(value - yours[name]) > allowed * max(
                    abs(value), 0.1 if is_loss else 1
                ):
                    yield f"{name} is {value:.6g} and {yours[name]:.6g} at step {step}."


def _size(values: list[float]) -> float:
    return math.sqrt(statistics.fmean(value * value for value in values)) if values else 0.0


def _gap(values: list[float], others: list[float]) -> float:
    """What a quarter of the numbers differ by, at least."""
    gaps = sorted(abs(a - b) for a, b in zip(values, others, strict=False) if a or b)
    return gaps[3 * len(gaps) // 4] if gaps else 0.0
