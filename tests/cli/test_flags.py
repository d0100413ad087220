import subprocess
import sys

import pytest

from tests.commands import MAIN, call, error_of, json_of, output_of
from tests.stores import write_store


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")
    write_store(root / "books", [16] * 24)
    write_store(root / "studio-v1.2", [8] * 8)
    return root


def weights_in(plan):
    return {source["name"]: source["weight"] for source in plan["sources"]}


def test_a_folder_of_stores_gives_sources_that_overrides_can_name(root):
    plan = json_of("plan", f"--data={root}", "--config.sources.studio-v1.2.weight=2.5")
    assert weights_in(plan) == {"books": 1, "studio-v1.2": 2.5}
    plan = json_of("plan", "--data", f"a={root}/books", f"--data={root}/books/")
    assert weights_in(plan) == {"a": 1, "books": 1}


def test_overrides_of_every_type_reach_the_plan(root):
    plan = json_of(
        "plan",
        f"--data={root}/books",
        *("--config.batch.frame-budget", "400"),
        "--config.batch.replicas=2",
        "--config.batch.remainder=pad",
        "--config.batch.frame_edges=(20, 50)",
        "--config.batch.token_edges=10",
        "--config.sources.books.weight=1.25",
        "--config.mel_dtype=float16",
        "--noconfig.prior.enabled",
        "--config.code_switching",
        "--config.loader.prefetch_bytes=1gb",
    )
    row_bytes = 20 * 100 * 2 + 2 * 10 * 4 + 3 * 4 + 1
    shape = {"rows": 32, "frames": 20, "tokens": 10, "bytes": 32 * row_bytes}
    assert shape.items() <= plan["shapes"][0].items()
    assert (plan["frame_budget"], plan["filler"], plan["duplicates"]) == (800, 2, 0)


@pytest.mark.parametrize("before", [["--config=speech"], ["--config", "speech"], ["--json"]])
def test_the_command_may_follow_flags(root, before):
    assert "steps_per_epoch" in json_of(*before, "plan", f"--data={root}")


def test_a_value_that_is_a_commands_name_is_a_value(root):
    assert 'no split "plan"' in error_of("--config.split", "plan", f"--data={root}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--stepz=3", "run has no flag --stepz. Did you mean --steps?"),
        ("--steps=-1", "--steps: must be at least 0"),
        ("--steps=many", "--steps: invalid number value: 'many'"),
        ("plann", "no command 'plann'. Did you mean plan?"),
        ("--config=absent.py", "absent.py: no such config file"),
        ("--config.batch.frame_budjet=1", "frame_budjet is no setting. Did you mean frame_budget?"),
        ("--config.batch.frame_budget=lots", "--config.batch.frame_budget=lots is not valid"),
        ("--config.batch.frame_budget", "--config.batch.frame_budget=True is not valid"),
        ("--config.batch.frame_edges=(8,", "frame_edges"),
        ("--config.batch.remainder=keep", "fill"),
        ("--config.shuffle=maybe", "--config.shuffle=maybe is not valid"),
        ("--config.batch=3", "is a group of settings"),
        ("--config.seed.x=3", "--config.seed is a value"),
        ("--config.sources.simple.weight=2", "Did you mean sample?"),
        ("--config.errors.max_rate=2", "config.errors.max_rate=2.0 is out of range"),
        ("--data=", "--data is empty"),
        ("--data=a=x --data=a=y", "Two sources are named a"),
    ],
)
def test_a_mistake_gives_one_line(words, message):
    assert message in error_of(*words.split())


def test_json_is_alone_on_stdout_though_the_config_prints(root, tmp_path):
    config = tmp_path / "noisy.py"
    config.write_text("from input_pipeline import SpeechConfig as get_config\nprint('hello')")
    code, out, err = call(f"--config={config}", f"--data={root}", "--steps=1", "--json")
    assert (code, out[0], out.count("\n"), err) == (0, "{", 1, "hello\n")


def test_control_characters_in_data_never_reach_the_terminal(tmp_path):
    store = write_store(tmp_path / "a\x1b[2J", [4], id=["\x1b[31m\nred"])
    assert r"from a\x1b[2J/\x1b[31m\nred" in output_of(f"--data={store}", "--steps=1")
    (store / "mels.f16").write_bytes(b"")
    assert "\x1b" not in error_of(f"--data={store}")


def test_help_shows_the_commands_own_flags_without_importing_jax():
    command = [sys.executable, "-X", "importtime", MAIN, "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--checkpoint_dir" in result.stdout
    assert "--validation_fraction" not in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "grain", "torch"}
