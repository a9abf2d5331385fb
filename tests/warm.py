"""Runs the command in a fork of a process that has imported torch, which spares each test two seconds.

The launcher and its ranks are real processes, and only the fork server is left out. Tests of how ranks start and
stop use the real command.
"""

import multiprocessing
import os
import signal
import sys
import tempfile

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["warm_imports"])


def run(arguments, folder, environment):
    """The exit status and the output."""
    with tempfile.NamedTemporaryFile() as output:
        process = CONTEXT.Process(target=_command, args=(arguments, folder, environment, output.name))
        process.start()
        process.join(500)
        process.kill()
        return process.exitcode, output.read().decode()


def _command(arguments, folder, environment, output):
    from runner import cli
    from runner.launch import forks, programs

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, **{forks.LAUNCHER_VARIABLE: str(os.getpid())})
    sys.path[:] = [str(folder), *(entry for entry in sys.path if "/tests" not in entry)]
    programs.redirect_output(output)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    forks._context, forks._warming = multiprocessing.get_context("fork"), True
    forks.warm_up_on_a_guess = lambda arguments: None
    sys.exit(cli.main(arguments))
