"""The command line: pick the command, and turn how it ends into an exit status."""

import importlib
import os
import signal
import sys
from contextlib import suppress

from runner.distributed.resolvers import outside_rank
from runner.errors import Failure, Refused, nearest
from runner.launch import console, forks, signals

COMMANDS = (
    "resume",
    "branch",
    "verify",
    "evaluate",
    "predict",
    "export",
    "status",
    "report",
    "cancel",
    "doctor",
    "speedtest",
)


def main(arguments: list[str]) -> int:
    signals.install()
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        command, arguments = _split(arguments)
        if command in ("train", "verify") and not outside_rank():
            forks.warm_up_on_a_guess(arguments)
        status: int = importlib.import_module(f"runner.commands.{command}").main(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Refused, Failure, OSError) as error:
        print(f"runner: {error}", file=sys.stderr)
        return 2 if isinstance(error, Refused) else 1
    except signals.Interrupted as interruption:
        return 128 + interruption.signal
    finally:
        with suppress(signals.Interrupted):
            console.drain()


def _split(arguments: list[str]) -> tuple[str, list[str]]:
    if {"--help", "-h"}.intersection(arguments) or arguments[:1] == ["help"]:
        return "train", ["--help"]
    first = arguments[0] if arguments else "-"
    if first in COMMANDS:
        return first, arguments[1:]
    if "=" not in first and not first.startswith(("-", "~")):
        raise Refused(f"{first} is neither a command nor key=value.{nearest(first, COMMANDS)} See --help.")
    return "train", arguments
