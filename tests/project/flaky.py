"""As one of `imports`: while there is a file named trouble, half of all accesses to run folders fail as it says."""

import errno
import os
import random
import sys

draw = random.Random()


def hook(event, arguments):
    if event in (
        "open",
        "os.listdir",
        "os.scandir",
        "os.rename",
        "os.mkdir",
        "os.link",
    ) and f"{os.getcwd()}/run" in str(arguments[0]):
        for name in ("ESTALE", "ENOSPC"):
            if os.path.exists(f"trouble-{name}") and draw.random() < 0.5:
                writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
                if name == "ESTALE" or writes:
                    raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)), arguments[0])


sys.addaudithook(hook)
