"""Starts a script in several processes as torchrun does, but with a store that listens on loopback only."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
LOOPBACK = socket.if_indextoname(1)


@contextmanager
def private_store():
    """Yield the variables with which every process of a group is a client of this one's store."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    sockets = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    yield (
        os.environ | address | sockets | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    )
    del store


def run_processes(*arguments, cwd, count=2, check=True, seconds=280, **variables):
    """Return each process's exit code and output. Unlike torchrun, this ends none when another fails."""
    with private_store() as environment, ExitStack() as stack:
        started = []
        for rank in map(str, range(count)):
            places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, cwd=cwd, env=environment | places | variables, stdout=log, stderr=log)
            stack.callback(process.kill)
            started.append((process, log))
        ended = [(process.wait(seconds), log.seek(0) or log.read()) for process, log in started]
    assert not (check and any(code for code, _ in ended)), "\n".join(output[-4000:] for _, output in ended)
    return ended
