"""Prepares DATA into FOLDER/out on two Ray nodes, and kills the second in the middle of a shard.

test_ray.py runs this, in an environment that keeps Ray on loopback.
"""

import os
import pathlib
import sys
import threading
import time

from ray._private.node import Node
from ray.cluster_utils import Cluster

import input_pipeline as ip

DATA, FOLDER = map(pathlib.Path, sys.argv[1:])
NODE = {
    "node_ip_address": "127.0.0.1",
    "num_cpus": 1,
    "num_gpus": 1,  # Only a number to Ray. Stating these two spares its search for accelerators.
    "resources": {"TPU": 0},
    "object_store_memory": 80 << 20,
    "include_log_monitor": False,
}


def make():
    is_doomed, seen = os.environ["NODE"] == "second", []
    with open(FOLDER / "set_up", "a") as log:
        print(os.environ["NODE"], os.environ["CUDA_VISIBLE_DEVICES"], file=log)

    def double(record):
        seen.append(record["id"])
        if is_doomed and len(seen) == 4:  # The second record of its second shard.
            (FOLDER / "stuck").touch()
            time.sleep(300)
        while not (is_doomed or (FOLDER / "stuck").exists()):
            time.sleep(0.05)
        return {**record, "codec_emb": 2 * record["codec_emb"]}

    return double


def kill_second_node():
    while not (FOLDER / "stuck").exists():
        time.sleep(0.05)
    cluster.remove_node(second, allow_graceful=False)


# With its dashboard and its statistics off, Ray still starts the dashboard's process, which asks
# for cloud metadata and tells Ray's makers that statistics are off. No setting keeps it away.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *_, **__: None

cluster = Cluster()
try:
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    head = {"include_dashboard": False, "no_monitor": True, "_system_config": quick}
    cluster.add_node(**NODE, **head, env_vars={"NODE": "head"})
    second = cluster.add_node(**NODE, env_vars={"NODE": "second"})
    threading.Thread(target=kill_second_node, daemon=True).start()
    options = {"transform": make, "shard_records": 2, "ray_address": cluster.address, "ray_gpus": 1}
    ip.prepare(DATA, FOLDER / "out", to="array_record", **options)
finally:
    cluster.shutdown()
