"""Totals and tables of the verdicts, which are held as `{entry's name: {column: verdict}}`."""

import collections
import importlib.metadata
import textwrap

from tests.zoo.compare import Outcome

REQUIRED_SHARE = 0.97
HEADING = "## Results\n"


def _tally(results, column):
    return collections.Counter(row[column].outcome for row in results.values())


def _running(tally):
    return tally.total() - tally[Outcome.NOT_RUN]


def passes(results, columns):
    """No model is wrong, and enough of those that run in one process are right in every column."""
    rows = [{row[column].outcome for column in columns} for row in results.values()]
    ran = [row for row in rows if row != {Outcome.NOT_RUN}]
    enough = ran.count({Outcome.RIGHT}) >= REQUIRED_SHARE * len(ran) > 0
    return enough and not any(Outcome.WRONG in row for row in ran)


def totals(results, column):
    tally = _tally(results, column)
    right, ran = tally[Outcome.RIGHT], _running(tally)
    return (
        f"{right} of {ran} right ({right / max(ran, 1):.1%}), "
        f"{tally[Outcome.WRONG]} wrong, {tally[Outcome.RAISES]} raise, "
        f"{sum(row[column].round_trips > 0 for row in results.values())} wait"
    )


def _table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _versions():
    found = []
    for name in ("torch", "Transformers", "Diffusers"):
        try:
            found.append(f"{name} {importlib.metadata.version(name).split('+')[0]}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"no {name}")
    return f"{found[0]}, {found[1]} and {found[2]}"


def markdown(entries, results, columns):
    families = collections.defaultdict(dict)
    for entry in entries:
        families[entry.family.capitalize()][entry.name] = results[entry.name]

    def counts(rows):
        tallies = [_tally(rows, column) for column in columns]
        return [str(len(rows)), *(f"{t[Outcome.RIGHT]} of {_running(t)}" for t in tallies)]

    rows = [[family, *counts(rows)] for family, rows in (families | {"All": results}).items()]
    parts = [
        f"With {_versions()} on CPU.\nA cell counts the models that are right, of those that run "
        "in one process.",
        _table(["Family", "Models", *(column.capitalize() for column in columns)], rows),
    ]

    exceptions = collections.defaultdict(list)
    for entry in entries:
        for column in columns:
            if (verdict := results[entry.name][column]).outcome is not Outcome.RIGHT:
                exceptions[entry.name, verdict.outcome.value, verdict.reason].append(column)
    if exceptions:
        rows = [
            [f"`{name}`", ", ".join(where), outcome, f"`{_in_a_cell(reason)}`"]
            for (name, outcome, reason), where in exceptions.items()
        ]
        parts.append(_table(["Model", "Columns", "Outcome", "Reason"], rows))

    waits = {name: [row[column].round_trips for column in columns] for name, row in results.items()}
    if rows := [[f"`{name}`", *map(str, trips)] for name, trips in waits.items() if any(trips)]:
        parts.append("These make round trips in a step. The others make none.")
        parts.append(_table(["Model", *(column.capitalize() for column in columns)], rows))

    parts.append("These are right in every column.")
    for family, rows in families.items():
        right = [
            name
            for name, row in rows.items()
            if all(row[column].outcome is Outcome.RIGHT for column in columns)
        ]
        if right:
            names = textwrap.fill(" ".join(right), 100, break_on_hyphens=False)
            parts.append(f"### {family}\n\n```text\n{names}\n```")
    return "\n\n".join(parts) + "\n"


def _in_a_cell(text):
    return text.replace("`", "'").replace("|", "\\|")


def write(page, entries, results, columns):
    """Replace the last section of `page`, which is the results."""
    method = page.read_text(encoding="utf-8").partition(HEADING)[0].rstrip()
    page.write_text(f"{method}\n\n{HEADING}\n{markdown(entries, results, columns)}", "utf-8")
