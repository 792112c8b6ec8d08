"""The last step's operations, and the tensors that pass between them, in Graphviz's language."""

from __future__ import annotations

from regent._simulator import history as events
from regent._simulator.history import History
from regent._simulator.text import printable, short_line


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities, even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'


def to_dot(history: History) -> str:
    log = history.events
    ends = [at for at, event in enumerate(log) if event[0] == events.STEP] or [len(log)]
    first, last = [-1, *ends][-2:]
    label, edges = "", []
    nodes: dict[str, list[str]] = {}
    #: By tensor, or by the negative of a slot between streams: the event that last wrote it.
    writers: dict[int, int | None] = {}
    for at, (action, _, _, *fields) in enumerate(log[:last]):
        if action == events.LABEL:
            label = fields[0]
        elif action == events.ALIAS:
            writers[fields[0]] = writers.get(fields[1])
        elif action == events.POST:
            writers[-fields[0]] = writers.get(fields[1])
        elif action == events.COLLECT and fields[2]:
            writers[fields[1]] = writers.get(-fields[0])
        elif action == events.RUN and at > first:
            number, outputs, operands, line, _ = fields
            kernel = history.kernels[number]
            colour = "#fbd9b5" if any(load.traffic for load in kernel.loads) else "#d6e6f7"
            text = _quoted(kernel.name, short_line(history.lines[line]))
            nodes.setdefault(label, []).append(f'n{at} [label={text}, fillcolor="{colour}"];')
            sources = dict.fromkeys(map(writers.get, operands))
            edges += [f"n{source} -> n{at};" for source in sources if source is not None]
            writers.update(dict.fromkeys(outputs or operands[:1], at))
    lines = ["digraph step {", 'node [shape=box, style="rounded,filled"];', *nodes.pop("", [])]
    for number, (name, members) in enumerate(nodes.items()):
        lines += [f"subgraph cluster_{number} {{", f"label={_quoted(name)};", *members, "}"]
    return "\n".join([*lines, *edges, "}\n"])
