"""Sections that time one operator, fetch or collective."""

from benchmarks import report
from benchmarks.chart import PRIMITIVES
from benchmarks.contestants import scaled
from benchmarks.report import bar, ratio, target, wall_ratio


def op(field, options):
    print("a = torch.add(a, b) on 8x8, per operator, including the final fetch (no targets)")
    counts = scaled(options.scale, plain=50_000, regent=20_000, dtensor=5_000, monarch=200)
    results = field.race("add_function", counts, options.rounds)
    report.times(results)
    bar(PRIMITIVES, "A small operator", "DTensor", wall_ratio(results, "dtensor", "regent"))
    bar(PRIMITIVES, "A small operator", "one process", wall_ratio(results, "plain", "regent"))


def fetch(field, options):
    print("Fetching one 8x8 tensor")
    results = field.race("fetch", scaled(options.scale, regent=500, monarch=60), options.rounds)
    report.times(results)
    speedup = wall_ratio(results, "monarch", "regent")
    target("Monarch, over Regent", speedup, ">=", 10)
    bar(PRIMITIVES, "A fetch", "Monarch", speedup)


def global_view(field, options):
    print("a = torch.add(a, b), warm, with 8x8 on each rank, per operator")
    counts = scaled(options.scale, **{"per-rank": 20_000, "global": 20_000})
    results = field.race("add_function", counts, options.rounds)
    report.times(results)
    target("global, over per-rank", wall_ratio(results, "global", "per-rank"), "<=", 1.1)


def types(field, options):
    print("a = torch.add(a, b) on remote tensors, per operator")
    counts = scaled(options.scale, undeclared=20_000, declared=20_000)
    results = field.race("add_function", counts, options.rounds)
    report.times(results)
    target("declared, over undeclared", wall_ratio(results, "declared", "undeclared"), "<=", 1.05)
    for mode, suffix, peers, least in ("local", "", 2_000, 5), ("global", "-global", 200, 40):
        print(f"a = a + b on plain tensors sharded over two axes, checked in {mode} mode")
        ours, theirs = f"checked{suffix}", f"spmd_types{suffix}"
        counts = scaled(options.scale, plain=50_000, **{ours: 10_000, theirs: peers})
        results = field.race("add_operator", counts, options.rounds)
        report.times(results)
        target("spmd_types, over Regent", wall_ratio(results, theirs, ours), ">=", least)


def replay(field, options):
    print("a = a + b on 8x8, replayed 1,000 at a time, per operator, including the final fetch")
    counts = scaled(options.scale, plain=100, compiled=100, monarch=1)
    report.times(field.race("add_replayed", counts, options.rounds, length=1_000))

    print("\nThe controller's CPU for one replay, by the length of the recording")
    counts = scaled(options.scale, compiled=100)
    results = {
        f"{length:,}": figures
        for length in (100, 1_000, 10_000)
        for figures in field.race("replay_call", counts, options.rounds, length=length).values()
    }
    report.times(results)
    target(
        "10,000 operators, over 100", ratio(results, ("10,000", "cpu"), ("100", "cpu")), "<=", 1.1
    )


def all_reduce(field, options):
    sizes = ("4 B", 4, 500, 5), ("64 KB", 1 << 16, 300, 5), ("1 MB", 1 << 20, 60, 2)
    for label, nbytes, count, least in (*sizes, ("64 MB", 1 << 26, 3, 2)):
        print(f"An all-reduce of {label}, in place, on two ranks")
        counts = scaled(options.scale, **{"torchrun": count, "per-rank": count})
        results = field.race("all_reduce", counts, options.rounds, nbytes=nbytes)
        report.times(results)
        speedup = wall_ratio(results, "torchrun", "per-rank")
        target("gloo, over Regent", speedup, ">=", least)
        if label in ("64 KB", "64 MB"):
            bar(PRIMITIVES, f"All-reduce of {label}", "gloo", speedup)


def miss(field, options):
    print("A call that misses the plan cache, on a 2x2x2 mesh")
    for op in ("mm", "add", "view"):
        for case in (op, f"{op}, redistributing"):
            counts = scaled(options.scale, **{"regent-3d": 8, "dtensor-3d": 1})
            if case == "view, redistributing":
                del counts["dtensor-3d"]  # DTensor refuses a view that needs communication.
            results = field.race("plan_miss", counts, options.rounds, case=case)
            ms = {name: figures["wall"] * 1e3 for name, figures in results.items()}
            peer = f"{ms['dtensor-3d']:.1f} ms" if "dtensor-3d" in ms else "refuses"
            target(f"{case} (DTensor {peer})", ms.get("regent-3d"), "<", 5, "ms")
