"""Sections that time whole steps of training and generation."""

import itertools

from benchmarks import report
from benchmarks.chart import BOTH_COMPILED, EAGER, ONLY_REGENT_COMPILED
from benchmarks.contestants import scaled
from benchmarks.report import bar, cpu_ratio, target, wall_ratio

#: Relative differences between contestants' losses: from rounding, and from other dropout masks.
SAME_LOSS, SIMILAR_LOSS = 1e-5, 0.05
#: The deep step's models, each with its title and tolerance. Masks move BERT's loss by 0.3%.
MODELS = {"llama": ("Llama", SAME_LOSS), "bert": ("BERT with dropout", 0.02)}
#: Each with its title and the peer that does the same under torchrun.
PARALLELISMS = {
    "dp": ("data parallel", "DDP"),
    "fsdp": ("fully sharded", "FSDP2"),
    "tp": ("tensor parallel", "DTensor"),
}


def _deep_cases(options):
    return itertools.product(options.model or MODELS, options.parallelism or PARALLELISMS)


def _race_deep(field, options, counts, model, parallelism, **settings):
    name, tolerance = MODELS[model]
    layers = max(round(32 * options.scale), 1)
    print(f"\n{name}, {layers} layers of width 16, {PARALLELISMS[parallelism][0]}")
    settings |= {"model": model, "parallelism": parallelism, "layers": layers}
    return field.race("deep_step", counts, min(options.rounds, 5), tolerance, **settings)


def deep(field, options):
    print("The deep step: a padded batch, backward, clipping, AdamW, a scheduler and loss.item()")
    counts = dict.fromkeys(("plain", "regent", "compiled", "replay-off", "torchrun"), 3)
    for model, parallelism in _deep_cases(options):
        how, peer = PARALLELISMS[parallelism]
        results = _race_deep(field, options, counts, model, parallelism)
        report.steps(results, torchrun=peer)
        cpu = {name: cpu_ratio(results, name, "plain") for name in counts}
        target("no decorator, controller CPU over plain", cpu["regent"], "<=", 1.5)
        wall = wall_ratio(results, "regent", "torchrun")
        target(f"no decorator, wall time over {peer}", wall, "<=", 1)
        target("compiled, controller CPU over plain", cpu["compiled"], "<=", 0.25)
        target("replay off, controller CPU over plain", cpu["replay-off"], "<=", 4)

        work = f"Deep {MODELS[model][0]}, {how}"
        if parallelism == "dp":
            bar(EAGER, work, "one process", wall_ratio(results, "plain", "regent"))
        bar(EAGER, work, peer, wall_ratio(results, "torchrun", "regent"))
        bar(ONLY_REGENT_COMPILED, work, peer, wall_ratio(results, "torchrun", "compiled"))


def lengths(field, options):
    print("The deep step, each time at a sequence length that is new")
    for case in _deep_cases(options):
        results = _race_deep(field, options, {"plain": 2, "regent": 2}, *case, new_lengths=True)
        report.steps(results)
        relative = cpu_ratio(results, "regent", "plain")
        target("new length, controller CPU over plain", relative, "<=", 6)
        field.stop("regent")  # The next case would find this one's plans for the same lengths.


def _gpt2_length(options):
    return max(round(96 * options.scale), 2)


def gpt2(field, options):
    length = _gpt2_length(options)
    print(f"A GPT-2 of 4 layers and width 384, on 8 rows of {length} tokens, per AdamW step")
    limits = {"dp": 0.97, "fsdp": 0.85}
    for (parallelism, limit), dropout in itertools.product(limits.items(), (0.0, 0.1)):
        how, peer = PARALLELISMS[parallelism]
        work = f"GPT-2{' with dropout' if dropout else ''}, {how}"
        print(f"\n{work}")
        settings = {"length": length, "fully_shard": parallelism == "fsdp", "dropout": dropout}
        counts = {"torchrun": 2, "regent": 2} | ({} if dropout else {"compiled": 2})
        tolerance = SIMILAR_LOSS if dropout else SAME_LOSS
        results = field.race("gpt2_step", counts, options.rounds, tolerance, **settings)
        report.steps(results, torchrun=peer)
        target(f"no decorator, over {peer}", wall_ratio(results, "regent", "torchrun"), "<=", limit)
        bar(EAGER, work, peer, wall_ratio(results, "torchrun", "regent"))
        if not dropout:
            relative = wall_ratio(results, "compiled", "torchrun")
            target(f"compiled, over {peer}", relative, "<=", 0.95)
            bar(ONLY_REGENT_COMPILED, work, peer, wall_ratio(results, "torchrun", "compiled"))


def mlp(field, options):
    print("A tensor-parallel MLP 64-256-64, batch 32, per SGD step")
    names = ("torchrun", "dtensor", "dtensor-compiled", "regent", "compiled")
    counts = scaled(options.scale, **dict.fromkeys(names, 300))
    results = field.race("mlp_step", counts, options.rounds, SAME_LOSS)
    report.steps(results, torchrun="hand-written")
    target("no decorator, over DTensor", wall_ratio(results, "regent", "dtensor"), "<=", 0.6)
    target("compiled, over hand-written", wall_ratio(results, "compiled", "torchrun"), "<=", 0.5)
    work = "MLP, tensor parallel"
    bar(EAGER, work, "DTensor", wall_ratio(results, "dtensor", "regent"))
    bar(EAGER, work, "hand-written gloo", wall_ratio(results, "torchrun", "regent"))
    bar(BOTH_COMPILED, work, "DTensor", wall_ratio(results, "dtensor-compiled", "compiled"))


def generation(field, options):
    print("Greedy decoding by a tensor-parallel Llama of 4 layers and width 256, per token")
    counts = scaled(options.scale, dtensor=24, regent=24)
    print("At lengths that neither has seen")
    results = field.race("generation", counts, options.rounds, loss_tolerance=0, repeat=False)
    report.steps(results)
    target("no decorator, over DTensor", wall_ratio(results, "regent", "dtensor"), "<=", 0.5)
    bar(EAGER, "Generation, tensor parallel", "DTensor", wall_ratio(results, "dtensor", "regent"))
    print("At lengths that both have seen (no targets)")
    report.steps(field.race("generation", counts, options.rounds, loss_tolerance=0, repeat=True))


def cuda(field, options):
    print(f"Steps on one {options.device} device, beside plain PyTorch on the same")
    limits = {"regent": 1.1, "compiled": 0.4, "cuda-graph": 0.4}
    names = {kind: f"{kind}:{options.device}" for kind in ("plain", *limits)}
    if not field.get(names["plain"]):
        return

    def judge(results):
        report.steps(results)
        for kind, limit in limits.items():
            relative = wall_ratio(results, names[kind], names["plain"])
            target(f"{kind}, wall time over plain", relative, "<=", limit)

    for model in options.model or MODELS:
        judge(_race_deep(field, options, dict.fromkeys(names.values(), 3), model, "dp"))
    settings = {"length": _gpt2_length(options), "fully_shard": False, "dropout": 0.0}
    print(f"\nA GPT-2 of 4 layers and width 384, on 8 rows of {settings['length']} tokens")
    counts = scaled(options.scale, **dict.fromkeys(names.values(), 20))
    judge(field.race("gpt2_step", counts, options.rounds, SAME_LOSS, **settings))
