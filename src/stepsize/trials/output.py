"""Leading what a training function prints into its trial's log."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

_LINES_SHOWN = 20
_BYTES_SEARCHED = 20_000
_redirections = ExitStack()


class _Stream:
    """Stands in for stdout or stderr. A logger that has kept it writes to the real stream once the trial is over."""

    def __init__(self, log: TextIO, name: str) -> None:
        self._log, self._name = log, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(getattr(sys, self._name) if self._log.closed else self._log, attribute)


@contextmanager
def captured(log: Path) -> Iterator[None]:
    """Keep this process's output in a log, and add its end to any error. `breakpoint()` ends that."""
    if threading.current_thread() is not threading.main_thread():  # Threads share their streams.
        yield
        return
    # Until the end it lies beside its folder, which some scripts want to be empty.
    path = log.parent.with_suffix(log.suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _redirections as stack:
            _redirect(stack, stack.enter_context(path.open("w", 1, "utf-8", "replace")))
            yield
    except Exception as error:
        if tail := _tail(path):
            error.add_note(f"The end of the trial's output:\n{tail}")
        raise
    finally:
        if path.stat().st_size:
            log.parent.mkdir(exist_ok=True)
            path.replace(log)
        else:
            path.unlink()


def release() -> None:
    """Give the screen back, for what must be seen before the trial is over."""
    _redirections.close()


def _redirect(stack: ExitStack, log: TextIO) -> None:
    """Compiled code writes to the descriptors, and a notebook's streams have none, so both are redirected."""
    _flush()
    for descriptor in (1, 2):
        stack.callback(os.close, saved := os.dup(descriptor))
        stack.callback(os.dup2, saved, descriptor)
        os.dup2(log.fileno(), descriptor)
    stack.callback(_flush)
    for stream in (sys.stdout, sys.stderr):  # Loggers that were made earlier hold these.
        if stream not in (sys.__stdout__, sys.__stderr__):
            with suppress(AttributeError):
                _replace(stack, stream, "write", log.write)
    _redirect_displays(stack, log)
    streams: list[Any] = [_Stream(log, "stdout"), _Stream(log, "stderr")]
    stack.enter_context(redirect_stdout(streams[0]))
    stack.enter_context(redirect_stderr(streams[1]))

    def debug(*args: Any, **kwargs: Any) -> Any:
        release()
        return sys.breakpointhook(*args, **kwargs)

    _replace(stack, sys, "breakpointhook", debug)


def _redirect_displays(stack: ExitStack, log: TextIO) -> None:
    """In a notebook, progress bars, tables and figures go by neither stream. The log gets their text."""
    if not (shell := (ipython := sys.modules.get("IPython")) and ipython.get_ipython()):
        return

    def publish(data: Mapping[str, object], *_: object, update: bool = False, **__: object) -> None:
        if not update and "text/plain" in data:
            print(data["text/plain"], file=log)

    _replace(stack, shell.display_pub, "publish", publish)
    _replace(stack, shell.display_pub, "clear_output", lambda *_, **__: None)


def _replace(stack: ExitStack, owner: object, name: str, value: object) -> None:
    before = getattr(owner, name)
    setattr(owner, name, value)
    stack.callback(setattr, owner, name, before)


def _flush() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        stream.flush()


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _BYTES_SEARCHED, 0))
        lines = file.read().decode(errors="replace").splitlines()
    return "\n".join([f"  {line:.500}" for line in lines if line.strip()][-_LINES_SHOWN:])
