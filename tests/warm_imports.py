"""What the process of warm.py imports, in the way of the runner's own fork server."""

from runner.worker import entry

entry.import_torch("warm", "runner.strategies.fsdp", "runner.commands.train")
