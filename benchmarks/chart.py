"""Draw the ratios that runs saved with --json, as bars on a logarithmic scale."""

import argparse
import json
import math
from pathlib import Path
from xml.sax.saxutils import escape

EAGER, BOTH_COMPILED, ONLY_REGENT_COMPILED, PRIMITIVES = "eager", "both", "regent", "primitives"
#: The groups of bars, from the top, with headings that say what stands beside what.
HEADINGS = {
    EAGER: "Whole steps: Regent with no decorator, beside eager PyTorch",
    BOTH_COMPILED: "Whole steps: regent.compile of the step, beside torch.compile of the model",
    ONLY_REGENT_COMPILED: "Whole steps: regent.compile, beside PyTorch that is not compiled",
    PRIMITIVES: "Single operations",
}
WIDTH, PEER, LEFT, RIGHT, ROW, TOP = 800, 290, 450, 84, 20, 36
STYLE = (
    "text{font-family:sans-serif;font-size:13px;fill:#222}.heading{font-weight:bold}"
    ".peer{fill:#666}.tick{text-anchor:middle;fill:#666}line{stroke:#e4e4e4}.even{stroke:#666}"
    ".faster{fill:#2a7ab0}.slower{fill:#c8553d}"
)


def _verdict(speedup):
    factor = max(speedup, 1 / speedup)
    digits = 0 if factor >= 10 else 1 if factor >= 2 else 2
    return f"{factor:.{digits}f}&#215; {'faster' if speedup >= 1 else 'slower'}"


def draw(bars):
    """An SVG of what `report.bar` recorded. A later bar replaces an earlier one of its name."""
    speedups = {(bar["group"], bar["work"], bar["peer"]): bar["speedup"] for bar in bars}
    low = math.log2(min(*speedups.values(), 1 / 2))
    high = math.log2(max(*speedups.values(), 2))
    # Powers of two, or of four where those would crowd.
    stride = 1 if high - low < 7 else 2
    powers = [p for p in range(math.ceil(low), math.floor(high) + 1) if p % stride == 0]

    def x(ratio):
        return round(LEFT + (math.log2(ratio) - low) / (high - low) * (WIDTH - LEFT - RIGHT), 1)

    parts, y = [], TOP
    for group, heading in HEADINGS.items():
        rows = {name[1:]: speedup for name, speedup in speedups.items() if name[0] == group}
        if not rows:
            continue
        parts.append(f'<text class="heading" x="12" y="{y + 20}">{heading}</text>')
        y += ROW + 8
        parts += [
            f'<line class="{"grid" if power else "even"}" x1="{x(2**power)}" x2="{x(2**power)}" '
            f'y1="{y - 2}" y2="{y + ROW * len(rows) - 3}"/>'
            for power in powers
        ]
        for (work, peer), speedup in rows.items():
            start, end = sorted((x(1), x(speedup)))
            parts += [
                f'<text x="12" y="{y + 12}">{escape(work)}</text>',
                f'<text class="peer" x="{PEER}" y="{y + 12}">vs {escape(peer)}</text>',
                f'<rect class="{"faster" if speedup >= 1 else "slower"}" x="{start}" y="{y}" '
                f'width="{max(end - start, 1):.1f}" height="15"/>',
                f'<text x="{end + 6:.1f}" y="{y + 12}">{_verdict(speedup)}</text>',
            ]
            y += ROW
    for power in powers:
        tick = 2**power if power >= 0 else f"1/{2**-power}"
        parts.append(f'<text class="tick" x="{x(2**power)}" y="{y + 14}">{tick}</text>')
    top = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 26}" width="{WIDTH}">',
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
        '<text class="heading" x="12" y="24" style="font-size:15px">'
        "Regent's speed over its peers', in wall time on two CPU workers</text>",
    ]
    return "\n".join([*top, *parts, "</svg>\n"])


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="where they overlap, the last counts")
    parser.add_argument("--chart", type=Path, required=True, help="the SVG file to write")
    options = parser.parse_args(arguments)
    bars = [bar for run in options.runs for bar in json.loads(run.read_text())["bars"]]
    if not bars:
        parser.error("these runs have nothing to draw")
    options.chart.write_text(draw(bars))


if __name__ == "__main__":
    main()
