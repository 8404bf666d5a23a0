"""Running a program under the supervisor, and reading its output line by line."""

import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_CHUNK = 65_536
LONGEST_LINE = 1_000_000
_CREDENTIALS = struct.Struct("iII")  # The writer's process, user and group.


def run(
    arguments: Sequence[str], folder: Path, timeout: float | None, on_line: Callable[[str, int], None], *, pipe: bool
) -> int | None:
    """Run a program to its end, and return its exit code, or None if it ran out of time.

    Args:
        arguments: The program and its arguments.
        folder: Where it runs.
        timeout: Seconds.
        on_line: Takes each line of output, and the process that wrote it, or 0 if that is not known.
        pipe: Give the program a pipe. Otherwise on Linux it writes to a socket, which tells the writer.
    """
    if pipe or sys.platform != "linux":
        ours, theirs = os.pipe()
        receive = partial(_from_pipe, ours)
    else:
        reader, writer = socket.socketpair()
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        ours, theirs = reader.detach(), writer.detach()
        receive = partial(_from_socket, ours)
    try:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", _SUPERVISOR, *arguments],
            stdin=subprocess.PIPE,
            stdout=theirs,
            stderr=theirs,
            cwd=folder,
            env={"PYTHONUNBUFFERED": "1", **os.environ},
            start_new_session=True,  # Ctrl-C reaches the search alone, which then closes the supervisor's input.
        )
    finally:
        os.close(theirs)
    assert supervisor.stdin
    alarm = threading.Timer(min(timeout or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX), supervisor.stdin.close)
    try:
        alarm.start()
        for line, process in _lines(receive):
            on_line(line.decode(errors="replace"), process)
        code = supervisor.wait()
        return None if supervisor.stdin.closed and code else code
    finally:
        alarm.cancel()
        os.close(ours)
        supervisor.stdin.close()
        supervisor.wait()


def _from_pipe(descriptor: int) -> tuple[bytes, int]:
    return os.read(descriptor, _CHUNK), 0


def _from_socket(descriptor: int) -> tuple[bytes, int]:
    with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as reader:
        data, extras, *_ = reader.recvmsg(_CHUNK, socket.CMSG_SPACE(_CREDENTIALS.size))
    return data, _CREDENTIALS.unpack(extras[0][2])[0] if extras else 0


def _lines(receive: Callable[[], tuple[bytes, int]]) -> Iterator[tuple[bytes, int]]:
    """Join each process's writes into lines, so that those of several processes never run into each other."""
    unfinished: dict[int, bytes] = {}
    while (received := receive())[0]:
        data, process = received
        lines = (unfinished.pop(process, b"") + data).splitlines(keepends=True)
        if not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < LONGEST_LINE:
            unfinished[process] = lines.pop()
        yield from ((line, process) for line in lines)
    yield from ((line + b"\n", process) for process, line in unfinished.items())
