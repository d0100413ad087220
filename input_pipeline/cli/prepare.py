"""Converts a dataset once, into a form that is fast to train from."""

import argparse
from typing import Any

from input_pipeline.cli.output import Output
from input_pipeline.config.common import SourceConfig


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="the audio corpus to read")
    add("--out", required=True, metavar="DIR", help="the new folder to write")
    add("--to", required=True, choices=["mels"], help="the format: a store of Vocos mels")
    add(
        "--validation_fraction",
        type=float,
        default=0.0,
        help="the share of training records to hold out, chosen by their ids (default: 0)",
    )
    add("--lang", default="", help="the language of every record, in place of the corpus's")
    add("--spk", default="", help="the speaker of every record, in place of the corpus's")


def execute(arguments: argparse.Namespace, output: Output) -> dict[str, Any]:
    """Writes the dataset, and returns its manifest."""
    from input_pipeline.preparation.mels import prepare_mels

    data = SourceConfig(path=arguments.data, lang=arguments.lang, spk=arguments.spk)
    manifest = prepare_mels(data, arguments.out, arguments.validation_fraction)
    splits = ", ".join(f"{count:,} {name}" for name, count in manifest["splits"].items())
    output.line(
        f"Wrote {arguments.out}: {splits} records, {manifest['frames']:,} frames, "
        f"{len(manifest['bad'])} bad records left out."
    )
    return manifest
