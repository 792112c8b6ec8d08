"""Print figures, judge them against their targets, and keep both for ``--json`` and the chart."""

import operator

_COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge}

#: What this run has found so far.
record = {"races": [], "bars": [], "failures": []}


def bar(group, work, peer, speedup):
    """Add a row to the chart. `speedup` is the peer's time over Regent's."""
    if speedup is not None:
        record["bars"].append({"group": group, "work": work, "peer": peer, "speedup": speedup})


def failure(name, reason, log):
    print(f"  {name} is not measured: {reason}")
    record["failures"].append({"contestant": name, "reason": reason, "log": log})


def ratio(results, top, bottom):
    """One (contestant, figure) over another, or None if either was not measured."""
    if top[0] not in results or bottom[0] not in results:
        return None
    return results[top[0]][top[1]] / results[bottom[0]][bottom[1]]


def wall_ratio(results, top, bottom):
    return ratio(results, (top, "wall"), (bottom, "wall"))


def cpu_ratio(results, top, bottom):
    return ratio(results, (top, "cpu"), (bottom, "cpu"))


def target(label, value, comparison, limit, unit="x"):
    if value is None:
        shown, verdict = "-", "not measured"
    else:
        shown = f"{value:.2f} {unit}"
        verdict = "met" if _COMPARISONS[comparison](value, limit) else "MISSED"
    print(f"  {label:<44}{shown:>12}   target {comparison} {limit:g} {unit}: {verdict}")


def times(results):
    """A row for each contestant, in microseconds and relative to the first."""
    base = next(iter(results), None)
    print(f"  {'':<18}{'wall, us':>12}{'CPU, us':>12}{f'wall/{base}':>20}")
    for name, figures in results.items():
        wall, cpu = figures["wall"], figures["cpu"]
        relative = wall / results[base]["wall"]
        print(f"  {name:<18}{wall * 1e6:>12.1f}{cpu * 1e6:>12.1f}{relative:>20.1f}")


def steps(results, **labels):
    """A row for each contestant, in milliseconds. `labels` gives some of them other names."""
    print(f"  {'':<18}{'wall, ms':>12}{'CPU, ms':>12}{'replayed':>12}")
    for name, figures in results.items():
        wall, cpu = figures["wall"] * 1e3, figures["cpu"] * 1e3
        share = f"{figures['replayed']:>12.1%}" if "replayed" in figures else ""
        print(f"  {labels.get(name, name):<18}{wall:>12.2f}{cpu:>12.2f}{share}")
