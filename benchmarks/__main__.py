"""Runs benchmarks and prints Markdown tables."""

import argparse
import os
import pathlib
import statistics
import tempfile

from benchmarks import audio, codec, harness, images, planning, prepare, robot, speech

WORKLOADS = {
    "speech": speech.WORKLOAD,
    "codec": codec.WORKLOAD,
    "waveforms": audio.WAVEFORMS,
    "fbank": audio.FBANK,
    "robot": robot.IN_ORDER,
    "robot_shuffled": robot.SHUFFLED,
    "robot_cold_s3": robot.COLD,
    "large_images": images.LARGE,
    "web_images": images.WEB,
    "prepare_mels": prepare.MELS,
    "prepared_images": prepare.IMAGES,
    "planning": planning.WORKLOAD,
}
REPORTS = {
    "padding": planning.report_padding,
    "codec_padding": codec.report_padding,
    "resume": speech.report_resume,
}


def main():
    """Runs the benchmarks named on the command line, by default all."""
    names = [*WORKLOADS, *REPORTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="runs the contenders whose names hold this")
    parser.add_argument(
        "--folder",
        type=pathlib.Path,
        default=pathlib.Path(tempfile.gettempdir(), "input_pipeline_benchmarks"),
        help="where the synthetic data is kept between runs",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")
    os.environ["INPUT_PIPELINE_CACHE"] = str(arguments.folder / "cache")

    for name in arguments.names or names:
        print(f"\n### {name}\n", flush=True)
        if name in REPORTS:
            REPORTS[name](arguments.folder)
            continue
        workload = WORKLOADS[name]
        results = harness.compare(workload, arguments.folder, arguments.rounds, arguments.only)
        print(f"| Loader | {workload.unit} | Ratio (range) | Target |\n|---|--:|--:|--:|")
        for result in results:
            ratios = result["ratios"]
            label = result["name"] + "".join(f", {n} workers" for n in result["setting"])
            ratio = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"
            target = f"{result['target']:g}x" if result["target"] else ""
            print(f"| {label} | {result['rate']:,.0f} | {ratio} | {target} |", flush=True)


if __name__ == "__main__":
    main()
