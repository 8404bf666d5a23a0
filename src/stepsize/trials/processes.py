"""The processes of this job, and how they agree.

They are those of torch's process group or, before there is one, those that the launcher's variables name. They talk
through torch's key-value store and not by collectives, so a process that waits can hear that another has failed. Each
makes the same exchanges in the same order.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from stepsize.trials import output

_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_ROLL_CALL = 600.0  # Seconds.
_GRACE = 20.0  # For the others to hear of a failure, before they are taken to be stuck in a collective.
_STOP_AFTER = 4  # Updates. Processes that share gradients are never this far apart.
_is_alone = ContextVar("alone", default=False)
command_line: list[str] = []
"""The arguments that would start another process like this one, where `sys.argv` has been made to show others."""


class ProcessFailedError(RuntimeError):
    """One of a job's processes failed where another did not, so they are out of step."""


@contextmanager
def alone() -> Iterator[None]:
    """Let searches, measurements and guards inside ignore the job's other processes, which are not making the call."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def group() -> Any:
    """Return `torch.distributed` if it has a group of several processes, and else None."""
    dist = None if _is_alone.get() else sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


def count() -> int:
    """Return the number of processes."""
    if dist := group():
        return int(dist.get_world_size())
    return 1 if _is_alone.get() else max(int(os.environ.get(name) or 1) for name in _COUNTS)


def rank() -> int:
    """Return this process's place among them. The first alone prints and writes."""
    if dist := group():
        return int(dist.get_rank())
    # Lightning gives the processes that it starts only their rank on the machine.
    ranks = (int(os.environ.get(name) or 0) for name in (*_RANKS, "LOCAL_RANK"))
    return next(filter(None, ranks), 0) if count() > 1 else 0


def can_talk() -> bool:
    """Whether there are several that can reach each other. Until they can, each works out the same steps alone."""
    is_launched = count() > 1 and {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return bool(group() or (is_launched and find_spec("torch")))


def are_unaware() -> bool:
    """Whether there are several that cannot, so that neither a clock nor an error may guide their steps."""
    return count() > 1 and not can_talk()


class _Line:
    """The store, and how many exchanges it has carried."""

    store: Any = None
    exchanges = 0

    def open(self) -> Any:
        if self.store is None:
            distributed = import_module("torch.distributed")

            shared = distributed.distributed_c10d._get_default_store() if group() else None
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self.store = distributed.PrefixStore(
                f"stepsize/{attempt}", shared or next(distributed.rendezvous("env://"))[0]
            )
        return self.store

    def key(self, name: object, back: int = 0) -> str:
        return f"{self.exchanges - back}/{name}"

    def wait(self, keys: list[str], seconds: float) -> bool:
        """Poll, since a store that blocks hears neither Ctrl-C nor its other threads."""
        started = time.monotonic()
        while not self.open().check(keys):
            if (waited := time.monotonic() - started) > seconds or self._is_given_up():
                return False
            time.sleep(min(waited / 10 + 1e-4, 0.05))
        return True

    def _is_given_up(self) -> bool:
        return bool(self.store.check(["given up"]))

    def exchange(self, value: Any, error: BaseException | None, seconds: float) -> list[Any]:
        store, keys = self.open(), [self.key(each) for each in range(count())]
        failure = error and _described(error)
        store.set(keys[rank()], json.dumps([value, failure]))
        if failure:
            store.set(self.key("failure"), failure)
        if not self.wait(keys, _GRACE if failure else seconds):
            absent = f"Process {[store.check([key]) for key in keys].index(False)} did not make this call."
            store.compare_set("given up", "", failure or f"{absent} Make it in each, or inside `with ss.alone():`.")
            raise ProcessFailedError(store.get("given up").decode()) from error
        values, failures = zip(*map(json.loads, store.multi_get(keys)), strict=True)
        store.delete_key(self.key(rank(), back=1))
        self.exchanges += 1
        if any(failures) and not all(failures):
            raise ProcessFailedError(next(filter(None, failures))) from error
        return list(values)

    def leave(self) -> None:
        """The first process may hold the store, so it leaves last."""
        if can_talk():
            self.open().set(self.key(f"left {rank()}"), "")
            self.wait([self.key(f"left {each}") for each in ([rank()] if rank() else range(count()))], _GRACE)

    def watch(self, over: threading.Event) -> None:
        """End this process if another has failed, and it is waiting for that one in a collective."""
        while not over.wait(1):
            with suppress(RuntimeError):  # The store has gone with the first process, and the launcher knows.
                if self.store and self.store.check([key := self.key("failure")]):
                    failure, exchanges = self.store.get(key).decode(), self.exchanges
                    if not over.wait(_GRACE + 2) and exchanges == self.exchanges and self.store.check([key]):
                        output.release()
                        print(
                            f"Ending process {rank()}, which waits for one that failed. {failure}",
                            file=sys.stderr,
                            flush=True,
                        )
                        os._exit(1)


_line = _Line()


def _described(error: BaseException) -> str:
    return f"{type(error).__name__} in process {rank()}: {error}"


@contextmanager
def owning_up_to(error: BaseException) -> Iterator[None]:
    """Wait inside for processes that may never come, since an error has taken this one out of a collective."""
    if not can_talk():
        yield
        return
    _line.open().set(key := _line.key("failure"), _described(error))
    yield
    _line.store.delete_key(key)


def gather(value: Any, error: BaseException | None = None) -> Sequence[Any]:
    """Return each process's plain value, or only this one's if it cannot talk.

    Raises:
        ProcessFailedError: Some came with an error, and others did not.
    """
    return _line.exchange(value, error, float("inf")) if can_talk() else [value]


def share[T](value: T) -> T:
    """Return the first process's plain value."""
    first: T = gather(value if rank() == 0 or not can_talk() else None)[0]
    return first


def roll_call() -> None:
    """Wait for all processes. The first gives up in the end, since it may be the only one that makes the call."""
    if can_talk():
        _line.exchange(None, None, float("inf") if rank() else _ROLL_CALL)


@contextmanager
def together() -> Iterator[None]:
    """Run a block in all processes, so that an error in one reaches the others."""
    roll_call()
    threading.Thread(target=_line.watch, args=(over := threading.Event(),), daemon=True).start()
    try:
        yield
    except ProcessFailedError:
        raise
    except Exception as error:
        gather(None, error)
        raise
    except BaseException as error:  # Ctrl-C or an exit, which waits for no one.
        if can_talk():
            for key in (_line.key("failure"), "given up"):
                _line.open().set(key, _described(error))
        raise
    else:
        gather(None)
        _line.leave()
    finally:
        over.set()


@contextmanager
def raising_in_all(kind: type[Exception]) -> Iterator[None]:
    """Let an error of this kind in the first process be one in all, so that they can all catch it and go on."""
    try:
        yield
    except kind as error:
        share(str(error))
        raise
    if message := share(""):
        raise kind(message)


class Stopping:
    """Lets processes that each report a loss of their own end a trial at one and the same update.

    Attributes:
        was_lost: Whether this process's run was, even if it then had to go on to its end.
    """

    def __init__(self) -> None:
        self._is_shared, self._stop, self.was_lost = False, 0, False

    def is_due(self, update: int, is_lost: bool) -> bool:
        """Return whether to stop now, given whether this process's run is lost."""
        if update == 1:
            self._is_shared = can_talk()
        if not self._is_shared:
            return is_lost
        store, key, self.was_lost = _line.open(), _line.key("stop"), self.was_lost or is_lost
        if update == 1:
            store.add(_line.key("reporting"), 1)
        if not self._stop:
            # A process that never reports would never stop, and wait for the others.
            if is_lost and store.add(_line.key("reporting"), 0) == count():
                store.compare_set(key, "", str(update + _STOP_AFTER))
            self._stop = int(store.get(key)) if store.check([key]) else 0
        return 0 < self._stop <= update
