"""A user's script, with no `__main__` guard, ends however its workers are stuck."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.delivery import jobs
from tests.stores import write_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are tied to it by prctl")

SCRIPT = """
import ctypes, os, signal, sys, threading

import jax
import numpy as np
from jax._src import xla_bridge

import input_pipeline as ip

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
jax.jit(lambda x: x + 1)(1)
parent, ending = os.getpid(), sys.argv[2]

def block(record):
    if record["id"] == "u9" and armed:
        os.write(1, b"stuck\\n")
        if os.getpid() == parent:
            threading.Event().wait()
        ctypes.PyDLL(None).pause()  # This keeps the GIL.
    return record

def note_backend(batch):
    return {**batch, "has_backend": np.full(8, xla_bridge.backends_are_initialized())}

def start(processes, timeout=0):
    global armed
    config = ip.SpeechConfig(sources={"data": ip.SourceConfig(path=sys.argv[1])}, shuffle=False)
    config.batch.frame_budget, config.batch.size, config.batch.max_shapes = 0, 8, 1
    config.loader.threads, config.loader.processes, config.loader.timeout = 1, processes, timeout
    armed = False
    pipeline = ip.build(config, record_transforms=[block], batch_transforms=[note_backend])
    pipeline.dataset()[0]  # Compiles the kernels, if they are not cached.
    batches = pipeline.to_jax()
    armed = True
    while not batches.get_state()["step"]:
        try:
            assert np.all(next(batches)["has_backend"]) == (not processes)
        except ip.DataError:  # On a busy machine, even the sound step may time out.
            pass
    return batches

if ending == "timeouts":
    threaded, spawned = start(0, 0.5), start(1, 0.5)
    try:
        next(threaded)
    except ip.DataError as error:
        print(error, file=sys.stderr)
    next(spawned)
else:
    batches = start(1)
    os.write(1, b"waiting\\n")
    next(batches)
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_script(folder, ending, lines, interrupt=lambda script: None):
    """Calls `interrupt` after so many lines, and checks that no worker outlives the script."""
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, folder / "train.py", write_store(folder / "data", [20] * 16), ending]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=jobs.environment(), start_new_session=True, **pipes
    ) as script:
        try:
            assert all(script.stdout.readline() for _ in range(lines)), script.stderr.read()
            (worker,) = psutil.Process(script.pid).children()
            interrupt(script)
            _, errors = script.communicate(timeout=60)  # A live worker would keep the pipes open.
        finally:
            script.kill()
    while not has_ended(worker):
        time.sleep(0.05)
    return script.returncode, errors


def test_timeouts_name_the_stuck_record_and_the_script_still_exits(tmp_path):
    code, errors = run_script(tmp_path, "timeouts", lines=2)
    assert code == 1
    named = [line for line in errors.splitlines() if 'step 1, record "u9"' in line]
    assert [line.count('stage "block"') for line in named] == [1, 1], errors


def test_ctrl_c_gives_one_traceback_and_leaves_no_worker(tmp_path):
    code, errors = run_script(tmp_path, "", 2, lambda script: os.killpg(script.pid, signal.SIGINT))
    assert code == -signal.SIGINT
    assert errors.count("Traceback") == 1


def test_a_killed_parent_leaves_no_worker(tmp_path):
    assert run_script(tmp_path, "", 2, subprocess.Popen.kill)[0] == -signal.SIGKILL
