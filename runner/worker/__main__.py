"""`python -m runner.worker FOLDER [RANK]`: what is started for each rank that is not forked."""

import sys

from runner.worker import entry

if __name__ == "__main__":
    sys.exit(entry.started(*sys.argv[1:]))
