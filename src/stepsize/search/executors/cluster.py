"""Trials on a Ray cluster."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepsize.extras import needs

_TOKEN = secrets.token_hex(32)  # One for the process, since Ray may remember it after a shutdown.


def _call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


def _start_privately(ray: Any, home: Path) -> None:
    """Start Ray on this machine, closed to the network. `home` is an empty folder that outlasts it."""
    from ray._private import ray_constants

    if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
        raise RuntimeError(f"Ray {ray.__version__} cannot be kept to loopback here: start it, and give its address.")
    # Ray asks the cloud providers' metadata services where it runs, even with statistics off, unless it finds this
    # file in the home folder. So its own processes get a home of their own, and trials get the real one back.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    homes = ("HOME", "USERPROFILE") if os.name == "nt" else ("HOME",)
    changes = {
        **dict.fromkeys(homes, str(home)),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this means loopback only on every system.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Ray may otherwise report that statistics are off.
    }
    # Ray's processes prove themselves with a token, which they would look for in two different homes.
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ):
        stored = Path.home() / ".ray" / "auth_token"
        changes |= {"RAY_AUTH_TOKEN_PATH": str(stored)} if stored.is_file() else {"RAY_AUTH_TOKEN": _TOKEN}
    for_trials = {"env_vars": dict.fromkeys(homes, str(Path.home()))}
    # This process read its own copy of the loopback setting when it imported Ray.
    was_open, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with _environment(changes):
            ray.init(
                "local",
                include_dashboard=False,
                resources={"TPU": 0},  # Describing a TPU takes a metadata query too.
                runtime_env=for_trials,
                logging_level=logging.ERROR,
            )
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_open


class RayExecutor(Executor):
    """Run trials as Ray tasks: `ss.tune(train, ..., executor=ss.RayExecutor(gpus=1))`.

    Args:
        address: The cluster's address. Left out, a connection already open is used, or Ray starts locally,
            where it listens on loopback only and makes no call out.
        cpus: CPUs for each trial.
        gpus: GPUs for each trial; a fraction shares one.

    Attributes:
        width: How many trials the cluster can run at once.
    """

    def __init__(self, address: str | None = None, *, cpus: float = 1, gpus: float = 0) -> None:
        with needs("ray"):
            import ray
        if cpus <= 0 or gpus < 0:
            raise ValueError(f"cpus={cpus:g}, gpus={gpus:g}: a trial needs some CPU, and no fewer than 0 GPUs.")
        self._ray: Any = ray
        self._connected_here = not ray.is_initialized()
        self._home: tempfile.TemporaryDirectory[str] | None = None
        if self._connected_here and address not in (None, "", "local"):
            ray.init(address, logging_level=logging.ERROR)
        elif self._connected_here:
            self._home = tempfile.TemporaryDirectory(prefix="stepsize-")
            _start_privately(ray, Path(self._home.name))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wanted = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        room = sum(int(min(node.get(name, 0) / amount for name, amount in wanted.items())) for node in nodes)
        self._tasks: list[Any] = []
        if not room and self._home:  # Only a real cluster can scale up.
            self.shutdown()
            raise ValueError(f"This machine cannot give a trial {cpus:g} CPUs and {gpus:g} GPUs: ask for fewer.")
        self.width = max(room, 1)
        self._remote = self._ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0)(_call)

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Start `function` as a task."""
        self._tasks.append(task := self._remote.remote(function, *args, **kwargs))
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def finish(done: Future[T]) -> None:
            if (error := done.exception()) is None:
                future.set_result(done.result())
            elif isinstance(error, self._ray.exceptions.RayTaskError):
                future.set_exception(error.as_instanceof_cause())
            else:  # The worker or its node was lost.
                future.set_exception(BrokenExecutor(str(error)))

        task.future().add_done_callback(finish)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel the tasks that are still running, and disconnect if the connection was made here."""
        while self._tasks:
            self._ray.cancel(self._tasks.pop(), force=True)
        if self._connected_here:
            self._ray.shutdown()
        if self._home:
            self._home.cleanup()
