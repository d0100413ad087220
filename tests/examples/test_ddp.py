import contextlib
import io
import json
import subprocess
import sys

import pytest

import input_pipeline as ip
from tests.delivery import jobs
from tests.stores import write_store

ddp = pytest.importorskip("examples.ddp")

CONFIG = """
import input_pipeline as ip

def get_config():
    config = ip.SpeechConfig(sources={{"data": ip.SourceConfig(path={store!r})}})
    config.batch.frame_budget, config.batch.max_shapes, config.batch.remainder = 400, 3, "pad"
    return config
"""


def rank_of_ddp(rank, count, port, flags):
    jobs.describe_torch_job(rank, count, port)
    sys.argv[1:] = flags
    with contextlib.redirect_stdout(io.StringIO()) as output:
        ddp.main()
    return output.getvalue()


def parsed(*outputs):
    return [json.loads(line) for output in outputs for line in output.splitlines()]


def test_ranks_end_together_with_disjoint_rows_and_resume(tmp_path):
    store = write_store(tmp_path / "store", [10 + i % 30 for i in range(45)])
    (tmp_path / "config.py").write_text(CONFIG.format(store=str(store)))
    config, checkpoint = f"--config={tmp_path}/config.py", f"--checkpoint={tmp_path}/saved.pt"
    unbroken = parsed(*jobs.run(rank_of_ddp, 1, [config, "--epochs=3"]))

    first = parsed(*jobs.run(rank_of_ddp, 1, [config, checkpoint, "--epochs=1"]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    torchrun += [f"--master-port={jobs.free_port()}", jobs.ROOT / "examples" / "ddp.py"]
    output = subprocess.check_output(
        [*torchrun, config, checkpoint, "--epochs=2"],
        env=jobs.environment(CUDA_VISIBLE_DEVICES=""),
        text=True,
    )
    second = sorted(parsed(output), key=lambda line: (line["step"], line["rank"]))
    third = parsed(*jobs.run(rank_of_ddp, 1, [config, checkpoint, "--epochs=3"]))

    pipeline = ip.build(ip.load_config(tmp_path / "config.py"))
    steps = pipeline.steps_per_epoch
    assert [(line["step"], line["rank"]) for line in second] == [
        (step, rank) for step in range(steps, 2 * steps) for rank in (0, 1)
    ]
    for line in second:
        rows = pipeline.records(line["step"])
        half = rows[line["rank"] * len(rows) // 2 :][: len(rows) // 2]
        expected = [row["id"] for row in half if row]
        assert line["records"] == expected or (not expected and len(line["records"]) == 1)

    losses = [line["loss"] for line in [*first, *second[::2], *third]]
    assert losses == pytest.approx([line["loss"] for line in unbroken], rel=1e-4)
    assert losses[-1] < losses[0]
