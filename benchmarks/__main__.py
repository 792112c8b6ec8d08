"""Time Regent beside plain PyTorch, DTensor, DDP, FSDP2, Monarch, Ray and spmd_types."""

import argparse
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import chart, report
from benchmarks.contestants import Field
from benchmarks.sections import SECTIONS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contestant gets")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the amount of work")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the headline ratios in")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; choose from {', '.join(SECTIONS)}")
    if args.rounds < 1 or not args.scale > 0:
        parser.error("--rounds and --scale must be positive")

    sys.stdout.reconfigure(line_buffering=True)
    print(
        f"torch {version('torch')}, Python {platform.python_version()}, "
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, "
        f"load {os.getloadavg()[0]:.1f}; medians of {args.rounds} rounds at scale {args.scale:g}"
    )
    for name in args.sections or SECTIONS:
        print()
        with Field() as field:  # Idle contestants use CPU, so none outlives its section.
            SECTIONS[name](field, args.rounds, args.scale)
    if args.chart and report.headlines:
        args.chart.write_text(chart.draw(report.headlines))


if __name__ == "__main__":
    main()
