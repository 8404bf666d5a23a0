"""Executors for trials: this process, or local worker processes."""

import os
import queue
import shutil
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_GPU_RATIO = "STEPSIZE_GPU_RATIO"


class ThisProcess(Executor):
    """Runs each call as it is submitted, so debuggers and Ctrl-C work as usual."""

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run `function` now."""
        future: Future[T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu.strip() for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu.strip()]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def environments(workers: int, cores: int, gpus: list[str]) -> list[dict[str, str]]:
    """Divide threads and GPUs among workers. With more workers than GPUs, they share them in turn."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(min(cores // workers, int(limit) if limit.isdigit() else cores), 1)
    each = max(len(gpus) // workers, 1)
    return [
        dict.fromkeys(_THREAD_VARIABLES, str(threads))
        | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus[worker * each % len(gpus) :][:each])} if gpus else {})
        | ({_GPU_RATIO: str(len(gpus) // each)} if gpus else {})
        for worker in range(workers)
    ]


def gpus_for_each_of_ours() -> int:
    """Return how many GPUs the search's own process sees for each that this one does, which may be a worker."""
    return int(os.environ.get(_GPU_RATIO, "1"))


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class LocalWorkers(Executor):
    """Worker processes with their own threads and GPUs. One that dies is replaced, and disturbs no other."""

    def __init__(self, workers: int) -> None:
        import loky

        self._waiters = ThreadPoolExecutor(workers)
        self._environments = environments(workers, loky.cpu_count(), _visible_gpus())
        self._processes = [self._start(slot) for slot in range(workers)]
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(workers):
            self._free.put(slot)

    def _start(self, slot: int) -> Any:
        import loky

        env = self._environments[slot]
        return loky.ProcessPoolExecutor(1, env=env, initializer=_die_with, initargs=(os.getpid(),))

    def _run[T](self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        slot = self._free.get()
        try:
            result: T = self._processes[slot].submit(function, *args, **kwargs).result()
        except BrokenExecutor:
            self._processes[slot] = self._start(slot)
            raise
        finally:
            self._free.put(slot)
        return result

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run `function` on the next free worker."""
        return self._waiters.submit(self._run, function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers, and whatever they are running."""
        self._waiters.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.shutdown(wait=wait, kill_workers=True)
