"""Deciding that a run hangs, and saying where.

Ranks leave their state in the run's folder, not on the network, so this works when the network is the fault.
"""

import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from runner.distributed.resolvers import Rank
from runner.runs.folder import Ending, Run, read_json, write_json

State = dict[str, Any]

WAITING_IN = ("torch/distributed/distributed_c10d.py", "runner/distributed/")
COMPILING_IN = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py", "torch/_inductor/async_compile.py")
MOST_STACKS = 4


class Judge:
    def __init__(self, run: Run, place: Rank, timeout_s: float) -> None:
        self.run, self.place, self.timeout_s = run, place, timeout_s
        self.folder = run.attempt.path / "ranks"
        self.period = min(timeout_s / 8, 30)
        self.clock, self.last = 0.0, -self.period
        self.heard: dict[int, tuple[State | None, float]] = {}  # each rank's state, and when it last changed
        self.noted = -1
        self.excused_until = 0.0

    def due(self, seconds: float) -> bool:
        self.clock += seconds
        return self.clock >= self.last + self.period

    def consider(self, own: State) -> None:
        """Publish this rank's state and, if it has stood still for long, look at the others'."""
        self.last = self.clock
        own = own | _activity(own["idle"] > 0)
        # Work that may take long need not end in a tick, so the timeout starts anew when it was last seen.
        if own["compiling"] or (own["patient"] and not own["waiting"]):
            self.excused_until = self.clock + self.timeout_s
        own |= {"clock": self.clock, "excused": self.clock < self.excused_until}
        write_json(self.folder / str(self.place.rank), own)
        if own["idle"] < self.period:
            self.heard.clear()
            return
        present = os.listdir(self.folder)
        for rank in range(self.place.size):
            state = read_json(self.folder / str(rank)) if str(rank) in present else None
            if rank not in self.heard or self.heard[rank][0] != state:
                self.heard[rank] = state, self.clock
        if own["idle"] > self.timeout_s:
            self._decide(own)

    def _decide(self, own: State) -> None:
        # Half of the timeout, and a second for a busy machine to get round to a live rank's thread.
        limit = self.timeout_s / 2 + 1
        silent = {rank: state for rank, (state, at) in self.heard.items() if self.clock - at > limit}
        live = {rank: state for rank, (state, _) in self.heard.items() if rank not in silent}
        if not silent:
            if any(not state or state["idle"] <= self.timeout_s for state in live.values()):
                return
            if busy := [rank for rank, state in live.items() if state and state["excused"]]:
                self._note(own, busy[0])
                return
        states = {rank: state for rank, state in live.items() if state}
        self.run.attempt.end(Ending("failed", _verdict(self.timeout_s, silent, states)))

    def _note(self, own: State, rank: int) -> None:
        state = self.heard[rank][0]
        if self.place.rank == 0 and self.noted != own["ticks"] and state:
            self.noted = own["ticks"]
            place = state["stack"][-1].strip().splitlines()[0]
            activity = "compiling" if state["compiling"] else state["activity"]
            print(f"rank {rank} is still {activity} after {state['idle']:.0f} s, at {place}", flush=True)


def _activity(with_stack: bool) -> State:
    frames = sys._current_frames()
    threads = [thread for thread in threading.enumerate() if thread.name.startswith(("MainThread", "checkpoint"))]
    tops = [frames[thread.ident] for thread in threads if thread.ident in frames]
    stack = traceback.format_stack(tops[0], limit=20) if with_stack else []
    waiting = any(part in top.f_code.co_filename for top in tops for part in WAITING_IN)
    return {"waiting": waiting, "compiling": any(map(_compiles, frames.values())), "stack": stack}


def _compiles(top: FrameType) -> bool:
    return any(frame.f_code.co_filename.endswith(COMPILING_IN) for frame, _ in traceback.walk_stack(top))


def _verdict(timeout_s: float, silent: dict[int, State | None], live: dict[int, State]) -> str:
    causes = [
        f"rank {rank} on {state['host']} does not answer (frozen, or its node is down)"
        if state
        else f"rank {rank} never joined"
        for rank, state in silent.items()
    ]
    earliest = min((state["step"], state["ticks"]) for state in live.values())
    behind = [rank for rank, state in live.items() if (state["step"], state["ticks"]) == earliest]
    behind = [rank for rank in behind if not live[rank]["waiting"]]
    if silent or len(behind) == len(live) > 1:
        behind = []
    causes += [f"rank {rank} on {live[rank]['host']} is behind at step {live[rank]['step']}" for rank in behind]
    if not causes:
        causes = [
            f"all ranks stand still at step {earliest[0]}. If their stacks show them waiting for each other, the "
            "network may be cut (try: python -m runner doctor), or they made different collective calls"
        ]
    groups: dict[tuple[int, str, str], list[int]] = {}
    for rank in (*behind, *(rank for rank in live if rank not in behind)):
        groups.setdefault((live[rank]["step"], live[rank]["activity"], "".join(live[rank]["stack"])), []).append(rank)
    stacks = [
        f"ranks {ranks}, {activity} after step {step}:\n{stack}" for (step, activity, stack), ranks in groups.items()
    ]
    headline = f"hung: {'; '.join(causes[:8])}. No progress for hang_timeout_s={timeout_s:g}."
    return "\n".join([headline, *stacks[:MOST_STACKS]]).rstrip()
