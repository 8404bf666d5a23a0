"""A search on two Ray nodes on the loopback address, in which one worker is killed."""

import math
import os
import sys
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import stepsize as ss

assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0", "Run this through its test, which confines Ray."
folder = Path(sys.argv[1])


def meet():
    (folder / f"node {ray.get_runtime_context().get_node_id()}").touch()
    deadline = time.monotonic() + 30
    while len(list(folder.glob("node *"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)


def train(trial):
    if trial.number == 3 and not (folder / "died").exists():
        (folder / "died").touch()
        os.kill(os.getpid(), 9)
    return (trial.steps / 2000) ** -0.3 + 0.02 * math.log2(trial.peak / 3e-3) ** 2


node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
try:
    cluster.add_node(**node)
    with ss.RayExecutor(cluster.address) as executor:
        for meeting in [executor.submit(meet) for _ in range(2)]:  # Outside the search, whose plan depends on time.
            meeting.result()
        result = ss.tune(train, 2000, executor=executor)
finally:
    cluster.shutdown()
print([(trial.number, trial.peak, trial.steps, trial.score) for trial in result.trials])
