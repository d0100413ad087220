import contextlib
import io
import itertools
import json
import os
import signal

import numpy as np
import pytest

import input_pipeline as ip
from tests.delivery import jobs

aligner = pytest.importorskip("examples.aligner")

STEPS, SAVE_EVERY, KILLED_AT = 20, 4, 6
CONFIG = """
import input_pipeline as ip

def get_config():
    config = ip.SpeechConfig(max_frames=640)
    config.sources = {{"lj": ip.SourceConfig(path={store!r})}}
    config.batch.frame_budget, config.batch.row_multiple, config.batch.max_shapes = 2560, 4, 2
    return config
"""


class Log(io.TextIOBase):
    """Appends to a file, and may kill the process once a step is in it."""

    def __init__(self, path, last_step):
        self._path, self._last_step = path, last_step

    def write(self, text):
        with self._path.open("a") as file:
            file.write(text)
        if text.strip() and json.loads(text)["step"] == self._last_step:
            os.kill(os.getpid(), signal.SIGKILL)


def rank_of_aligner(rank, count, port, devices, flags, log):
    jobs.prepare_jax(port, devices)
    hosts = [f"--coordinator=127.0.0.1:{port}", f"--num_processes={count}", f"--process_id={rank}"]
    with contextlib.redirect_stdout(log):
        aligner.main([*flags, *hosts] if count > 1 else flags)


@pytest.fixture(scope="module")
def runs(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("aligner")
    ip.prepare(real_data / "ljspeech", folder / "mels", to="mels")
    (folder / "config.py").write_text(CONFIG.format(store=str(folder / "mels")))

    def train(name, checkpoints, steps, processes=1, devices=1, killed_at=None):
        flags = [f"--config={folder}/config.py", f"--checkpoint_dir={folder / checkpoints}"]
        flags += [f"--steps={steps}", f"--save_every={SAVE_EVERY}"]
        ends = jobs.run(rank_of_aligner, processes, devices, flags, Log(folder / name, killed_at))
        assert ends == [killed_at and -signal.SIGKILL] * processes
        return name, [json.loads(line) for line in (folder / name).read_text().splitlines()]

    return dict(
        [
            train("unbroken", "first", STEPS),
            train("killed", "second", STEPS, killed_at=KILLED_AT),
            train("resumed", "second", 12),
            train("two processes", "second", 16, processes=2),
            train("three devices", "second", STEPS, devices=3),
        ]
    )


def test_the_loss_falls_on_real_speech(runs):
    losses = [line["loss"] for line in runs["unbroken"]]
    assert np.mean(losses[-6:]) < np.mean(losses[:6]) - 0.3


def test_a_killed_run_resumes_with_the_same_losses(runs):
    assert runs["killed"] == runs["unbroken"][: KILLED_AT + 1]
    assert runs["resumed"] == runs["unbroken"][SAVE_EVERY:12]


@pytest.mark.parametrize(("name", "start"), [("two processes", 12), ("three devices", 16)])
def test_other_hardware_resumes_with_the_same_records(runs, name, start):
    for line, expected in zip(runs[name], runs["unbroken"][start : start + 4], strict=True):
        assert line == {**expected, "loss": pytest.approx(expected["loss"], rel=1e-3)}


@pytest.mark.parametrize(("frames", "tokens"), [(6, 4), (5, 2), (1, 1)])
def test_forward_sum_adds_up_every_monotonic_path(frames, tokens):
    scores = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    paths = [np.cumsum([0, *moves]) for moves in itertools.product([0, 1], repeat=frames - 1)]
    sums = [scores[np.arange(frames), path].sum() for path in paths if path[-1] == tokens - 1]
    found = aligner.jax.jit(aligner.forward_sum)(scores, frames, tokens)
    assert found == pytest.approx(np.logaddexp.reduce(sums), abs=1e-5)
