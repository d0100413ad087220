"""Runs a test's function in several real processes, which talk to each other on loopback only.

The processes are forked from one server that has imported the large libraries and started nothing,
which saves each of them ten seconds.
"""

import functools
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import socket
import sys
import traceback

ROOT = pathlib.Path(__file__).parents[2]
CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ["input_pipeline.pipeline", "optax", "orbax.checkpoint", "pytest", "torch"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**more):
    """Returns the environment for a fresh interpreter that uses this checkout."""
    return {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", **more}


def run(function, count, *arguments):
    """Returns `function(rank, count, port, *arguments)` of each rank, or its exit code if none."""
    CONTEXT.set_forkserver_preload(_PRELOADED)
    port, ranks, results, processes = free_port(), {}, {}, []
    try:
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe(duplex=False)
            call = functools.partial(function, rank, count, port, *arguments)
            processes.append(CONTEXT.Process(target=_report, args=[call, theirs]))
            processes[-1].start()
            theirs.close()
            ranks[ours] = rank
        while ranks:
            for pipe in multiprocessing.connection.wait(list(ranks)):
                rank = ranks.pop(pipe)
                try:
                    results[rank], failure = pipe.recv()
                except EOFError:
                    processes[rank].join()
                    results[rank], failure = processes[rank].exitcode, None
                assert not failure, f"Rank {rank} of {count} failed:\n{failure}"
        return [results[rank] for rank in range(count)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _report(call, pipe):
    try:
        result = call()
        if "jax" in sys.modules:
            sys.modules["jax"].distributed.shutdown()
        pipe.send((result, None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


def prepare_jax(port, devices):
    """Gives this process its CPU devices, and keeps JAX's listening sockets on loopback."""
    import jax
    from jaxlib import _jax

    jax.config.update("jax_num_cpu_devices", devices)
    os.environ.update(JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}", no_grpc_proxy="127.0.0.1")
    # JAX has no setting for this, and would listen wherever the machine's name points.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )


def join_jax(rank, count, port, devices):
    import jax

    prepare_jax(port, devices)
    jax.distributed.initialize(
        f"127.0.0.1:{port}", count, rank, cluster_detection_method="deactivate"
    )


def describe_torch_job(rank, count, port):
    """Sets what torchrun would."""
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        GLOO_SOCKET_IFNAME="lo",
    )
