"""How much of the loader's work holds the GIL, which bounds the threads that it can use."""

import pathlib
import pickle
import shutil
import subprocess
import sys
import tempfile

from benchmarks import harness

_RUN = "import pickle, sys; run, arguments = pickle.load(open(sys.argv[1], 'rb')); run(*arguments)"
_TIMED = ("_load_steps (", "_convert_steps (", ";rate (")
"""The frames below which the workers, the transfer and the consumer of a timed run are."""


def _samples(scratch, *flags):
    """Counts py-spy's samples of running threads during the timed part of a run."""
    spy = shutil.which("py-spy", path=pathlib.Path(sys.executable).parent) or "py-spy"
    command = [spy, "record", "--format=raw", "--rate=200", f"--output={scratch}/stacks", *flags]
    command += ["--", sys.executable, "-c", _RUN, f"{scratch}/call"]
    subprocess.run(command, capture_output=True, check=False)  # It may fail once its work is done.
    lines = pathlib.Path(scratch, "stacks").read_text().splitlines()
    timed = [line for line in lines if any(frame in line for frame in _TIMED)]
    # py-spy takes a thread for running as it wakes or falls asleep.
    return sum(int(line.rpartition(" ")[2]) for line in timed if "wait (threading" not in line)


def report(workloads, root):
    """Prints the share for each contender that has a target."""
    print("| Workload | Share that holds the GIL | Most threads that help |\n|---|--:|--:|")
    for name, workload in workloads.items():
        for contender in (own for own in workload.contenders if own.target):
            with tempfile.TemporaryDirectory() as scratch:
                arguments = harness.prepared(workload, root), *contender.settings[0]
                pathlib.Path(scratch, "call").write_bytes(pickle.dumps((contender.run, arguments)))
                share = _samples(scratch, "--gil") / _samples(scratch)
            label = name + contender.name.removeprefix("input_pipeline")
            print(f"| {label} | {share:.1%} | {1 / share:.0f} |", flush=True)
