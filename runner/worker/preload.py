"""What the fork server imports. Nothing here may start CUDA or a thread, or import the user's code."""

import os
import signal

from runner.launch import forks, signals
from runner.worker import entry

signals.die_with_parent(int(os.environ[forks.LAUNCHER_VARIABLE]))
signals.disregard(signal.SIGHUP)  # the launcher hears it too, and has the ranks save
entry.import_torch(*os.environ[forks.STRATEGY_VARIABLE].split())
