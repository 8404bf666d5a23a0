"""Runs one command, and ends all that it started when it exits or when the search goes away.

This is a process of its own, because a search that is killed cannot clean up. It learns of that from
its standard input, a pipe that closes however the search ends.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

CANNOT_START = 127
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 3


def _end_descendants() -> None:
    ask = psutil.Process.terminate
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                ask(child)
        psutil.wait_procs(children, timeout=_GRACE_SECONDS)
        ask = psutil.Process.kill


def main(command: list[str]) -> int:
    """Return the command's exit code, or 128 plus the signal that ended it."""
    if sys.platform == "linux":  # Processes that detach themselves are then handed to this one.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.")
        return CANNOT_START

    def end_after(event: Callable[[], object]) -> None:
        event()
        over.set()

    for event in (child.wait, lambda: os.read(0, 1)):
        threading.Thread(target=end_after, args=[event], daemon=True).start()
    over.wait()
    code = -signal.SIGTERM if child.returncode is None else child.returncode
    _end_descendants()
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
