"""Run the races behind the first table of docs/performance.md, and write that table and its chart."""

import os
import platform
import re
import statistics
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import memory
import torch
from common import HEADER, Ratio, chosen_device, markdown
from matplotlib import rc_context
from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
PEERS = "torch", "gpytorch", "botorch", "scikit-learn", "pylibkriging"
LARGE = 10_000


def import_seconds(statement: str) -> float:
    """What it adds to ``import torch``, in a new process."""
    code = f"import time, torch; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def footprint() -> str:
    matrices = memory.alone(memory.training, "covary", LARGE) / (8 * LARGE**2)
    bare, used = map(import_seconds, ["import covary", "import covary.models, covary.kernels, covary.mlls"])
    return (
        f"A step at {LARGE:,} points peaks at {matrices:.2f} n × n matrices. `import covary` adds {bare:.3f} s to "  # noqa: RUF001
        f"`import torch`,\nand {used:.2f} s with its models, kernels and objectives."
    )


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    listed = re.search(r"model name\s*: (.*)", info.read_text()) if (info := Path("/proc/cpuinfo")).exists() else None
    return f"{torch.get_num_threads()} of {os.cpu_count()} cores of {listed[1] if listed else platform.processor()}"


def chart(ratios: list[Ratio], path: Path) -> None:
    figure = Figure(figsize=(9, 0.9 + 0.25 * len(ratios)), layout="constrained")
    labels = [f"{r.work.split(', evidence')[0]}  ({r.peer.split(', evidence')[0]})" for r in ratios]
    axes, speeds = figure.subplots(), [r.theirs / r.ours for r in ratios]
    colors = ["#2a6f97" if speed >= 1 else "#c8553d" for speed in speeds]
    bars = axes.barh(labels, [speed - 1 for speed in speeds], left=1, color=colors)
    axes.bar_label(bars, [r.cells()[-1] for r in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times as fast as the peer", xscale="log", ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xlim(min(*speeds, 1) / 2, 2 * max(speeds))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "covary"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def with_section(kind: str, text: str) -> str:
    """The page, with this text as its measurements for that kind of device."""
    opening, closing = f"<!-- make bench: {kind} -->\n", "<!-- end -->"
    before, _, rest = PAGE.read_text().partition(opening)
    return before + opening + text + "\n" + rest[rest.index(closing) :]


def main(device: str) -> None:
    kind, ratios = torch.device(device).type, []
    # The whole fits are imported last, because importing BoTorch changes GPyTorch's defaults for good.
    for name in ("training_step", "frozen", "sparse_steps", "whole_fit"):
        for ratio in import_module(name).ratios(device):
            print(*ratio.cells(), ratio.verdict(), sep=" | ", flush=True)
            ratios.append(ratio)
    picture = PAGE.with_name(f"performance-{kind}.svg")
    chart(ratios, picture)
    parts = [
        f"Measured on {hardware(device)}, with\n{', '.join(f'{name} {version(name)}' for name in PEERS)}.",
        f"![How many times as fast covary is as each peer]({picture.name})",
        "\n".join(markdown(HEADER, [ratio.cells() for ratio in ratios])),
        *([footprint()] if kind == "cpu" else []),
    ]
    PAGE.write_text(with_section(kind, "\n\n".join(parts)))


if __name__ == "__main__":
    main(chosen_device())
