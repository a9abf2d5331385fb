"""Turning what went wrong in a rank into the one message that the user reads."""

import errno
import re
import socket
import sys
import time
import traceback

from runner.errors import Failure, Refused, Retry, as_overrides, with_advice
from runner.runs.folder import Ending, Run
from runner.runs.topology import Topology

LOST_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|gloo/transport|remote process exited|Failed to recv|MPI_ERR_|NCCL comm"
)
PEER_GRACE_S = 3.0


def report(run: Run, rank: int, error: BaseException, topology: Topology, step: int) -> None:
    if isinstance(error, Retry):
        if topology.restartable:
            return run.attempt.end(Ending("failed", str(error), retry=error.changes))
        text = f"{error} Start again with {as_overrides(error.changes)}"
    elif isinstance(error, Failure | Refused):
        text = str(error)
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        text = f"the disk is full: {error}. Free some space, then resume; the last checkpoint is whole."
    else:
        trace = "".join(traceback.format_exception(error)).rstrip()
        headline = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
        if topology.size > 1 and LOST_PEER.search(str(error)) and not isinstance(error, OSError):
            time.sleep(PEER_GRACE_S)  # for the rank that caused this, or its keeper, to speak first
            headline = "lost its connection to another rank, which left no word. Try: python -m runner doctor"
        text = with_advice(f"{headline}\n{trace}")
    text = run.without_secrets(f"rank {rank} on {socket.gethostname()}: {text}")
    run.attempt.end(Ending("failed", text, step=step))
    if rank > 0:  # rank 0's log is shown to the user, who would read this twice
        print(text, file=sys.stderr)
