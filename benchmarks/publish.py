"""Turns results into the tables and the chart of the docs."""

import pathlib
import re
import statistics

DOCS = pathlib.Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- (?!end )(\w+) -->\n\n).*?(?=\n<!-- end -->)", re.DOTALL)
_OURS, _LIMIT = "input_pipeline", "limit"
_COLOURS = {_OURS: "#3574d4", _LIMIT: "#d9dde3", "": "#7d8796"}


def table(workloads):
    """Returns one Markdown table of what `harness.compare` gave for each workload."""
    lines = ["| Workload | Loader | Rate | Ratio (range) | Target | Of the limit |"]
    lines.append("|---|---|--:|--:|--:|--:|")
    for name, results in workloads.items():
        limit = next((own["rate"] for own in results if _kind(own) == _LIMIT), 0)
        for own in results:
            ratios, is_first = own["ratios"], own is results[0]
            cells = [
                f"**{name}**, {own['unit']}" * is_first,
                own["name"] + f", {own['workers']} workers" * (own["workers"] is not None),
                f"{own['rate']:,.0f}",
                f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"
                * (not is_first),
                f"{own['target']:g}x" * bool(own["target"]),
                f"{own['rate'] / limit:.0%}" if limit and own["name"] == _OURS else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def write(workloads, reports):
    """Draws the chart, and replaces what stands between each `<!-- NAME -->` and `<!-- end -->`."""
    tables = {"workloads": table(workloads), **reports}
    for page in DOCS.glob("*.md"):
        text = _BLOCK.sub(lambda found: f"{found[1]}{tables[found[2]]}", page.read_text())
        page.write_text(text)
    _chart(workloads, DOCS / "performance.svg")


def _kind(result):
    return next(kind for kind in _COLOURS if result["name"].startswith(kind))


def _chart(workloads, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    heights = [len(results) + 1 for results in workloads.values()]
    figure = Figure(figsize=(8, 0.21 * sum(heights)), layout="constrained")
    all_axes = figure.subplots(len(workloads), height_ratios=heights)
    for axes, (name, results) in zip(all_axes, workloads.items(), strict=True):
        ratios = [statistics.median(own["ratios"]) for own in results]
        colours = [_COLOURS[_kind(own)] for own in results]
        bars = axes.barh([own["name"] for own in results], ratios, color=colours)
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.set_title(name, loc="left", fontsize=9, fontweight="bold", pad=2)
        axes.set(xticks=[], xlim=(0, 1.1 * max(ratios)), frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})
