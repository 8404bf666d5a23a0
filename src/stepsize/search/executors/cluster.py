"""Trials on a Ray cluster."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any, TypeVar

from stepsize.extras import needs

T = TypeVar("T")


def _call(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


class RayExecutor(Executor):
    """Run trials as Ray tasks: `ss.tune(train, ..., executor=ss.RayExecutor(gpus=1))`.

    Args:
        address: The cluster's address. Left out, a connection already open is used, or Ray starts locally.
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
        if self._connected_here:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(address or "local", include_dashboard=None if address else False, logging_level=logging.ERROR)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wanted = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        room = sum(int(min(node.get(name, 0) / amount for name, amount in wanted.items())) for node in nodes)
        self._tasks: list[Any] = []
        if not room and not address and self._connected_here:  # Only a real cluster can scale up.
            self.shutdown()
            raise ValueError(f"This machine cannot give a trial {cpus:g} CPUs and {gpus:g} GPUs: ask for fewer.")
        self.width = max(room, 1)
        self._remote = self._ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0)(_call)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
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
