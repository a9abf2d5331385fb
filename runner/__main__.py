import sys

from runner.cli import main
from runner.launch import signals

if __name__ == "__main__":
    signals.exit(main(sys.argv[1:]))
