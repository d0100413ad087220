"""Runs the command line in this process, which spares importing JAX anew."""

import contextlib
import io
import json
import pathlib

from input_pipeline import cli

MAIN = pathlib.Path(__file__).parents[1] / "main.py"


def call(*words):
    """Returns the exit code, stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = cli.main([str(word) for word in words])
    return code, out.getvalue(), err.getvalue()


def output_of(*words):
    """Returns what a command that must succeed prints."""
    code, out, err = call(*words)
    assert code == 0, err
    return out


def json_of(*words):
    """Returns what a command that must succeed prints with --json."""
    return json.loads(output_of(*words, "--json"))


def error_of(*words):
    """Returns the one line that a command that must fail prints."""
    code, _, err = call(*words)
    assert (code, err[:7], err.count("\n")) == (1, "error: ", 1), err
    return err
