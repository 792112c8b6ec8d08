"""Check and simulate a training step of Llama 3 70B on 4,096 GPUs, on a machine that has none."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import regent
from regent.pipelining import Pipeline

LLAMA_3_70B = {
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def trainer(mesh, config, length, microbatches):
    """Ordinary training code, which would run on a real mesh as it is."""
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    layers, stages = config.num_hidden_layers, mesh.size("pp")
    splits = [f"model.layers.{layers * stage // stages}" for stage in range(1, stages)]
    plan = regent.plans.llama(sequence_parallel=True)
    plan |= {"*.embed_tokens.weight": {"tp": regent.S(1)}, "lm_head.weight": {"tp": regent.S(0)}}
    pipeline = Pipeline(
        model, mesh, splits, plan=plan, microbatches=microbatches, data_parallel="dp"
    )
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step():
        tokens = torch.randint(config.vocab_size, (mesh.size("dp") * microbatches, length))
        pipeline.step(lambda part: model(part, labels=part, use_cache=False).loss, tokens)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", type=int, default=64)
    parser.add_argument("--hardware", default="h100", help="h100, a100 or a profile's file")
    args = parser.parse_args()
    with regent.Simulator(hardware=args.hardware) as simulator:
        mesh = regent.proc_mesh(pp=8, dp=args.dp, tp=8)
        step = trainer(mesh, LlamaConfig(**LLAMA_3_70B), length=4096, microbatches=8)
        for _ in range(2):  # The first makes the optimizer's state.
            step()
    print(simulator.report())


if __name__ == "__main__":
    main()
