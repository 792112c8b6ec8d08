"""Improve a small language model by reinforcement learning, on three meshes.

A fully sharded trainer learns from a replay buffer, which generator actors fill. The reward is for
reciting the alphabet from a random letter on. The script only directs: weights go from the
trainer's ranks to the generators, and episodes from there to the buffer and back to those ranks.
"""

import argparse
import collections
import contextlib
import random
import string

import torch
import torch.nn.functional as F
from torch import nn

import regent
from regent import Actor, S, endpoint

LETTERS, LENGTH = string.ascii_lowercase, 8


class Model(nn.Module):
    """One transformer block over letters."""

    def __init__(self, width):
        super().__init__()
        self.letters, self.places = nn.Embedding(len(LETTERS), width), nn.Embedding(LENGTH, width)
        self.qkv, self.norm = nn.Linear(width, 3 * width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.head = nn.Linear(width, len(LETTERS))

    def forward(self, tokens):
        x = self.letters(tokens) + 0.1 * self.places(torch.arange(tokens.shape[1]))
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        return self.head(self.norm(x + self.mlp(x))).log_softmax(-1)


class Generator(Actor):
    def __init__(self, width, buffer):
        self.model, self.buffer = Model(width), buffer

    @endpoint
    @torch.no_grad()
    def play(self, weights, rows):
        """Fetch the weights, sample `rows` episodes, and return their mean reward and the first."""
        for arrival in [weights[n].read_into(p) for n, p in self.model.named_parameters()]:
            arrival.result()
        tokens, chances = torch.randint(len(LETTERS), (rows, 1)), []
        for _ in range(LENGTH):
            scores = self.model(tokens)[:, -1]
            tokens = torch.cat([tokens, torch.multinomial(scores.exp(), 1)], 1)
            chances.append(scores.gather(1, tokens[:, -1:]))
        rewards = (tokens[:, 1:] == (tokens[:, :-1] + 1) % len(LETTERS)).float()
        self.buffer.add.call_one(tokens, torch.cat(chances, 1), rewards - rewards.mean()).result()
        return rewards.mean().item(), "".join(LETTERS[token] for token in tokens[0])


class ReplayBuffer(Actor):
    def __init__(self, capacity):
        self.episodes = collections.deque(maxlen=capacity)

    @endpoint
    def add(self, *columns):
        self.episodes.extend(zip(*columns, strict=True))

    @endpoint
    def sample(self, rows):
        chosen = random.choices(self.episodes, k=rows)
        return [torch.stack(column) for column in zip(*chosen, strict=True)]


def episode_shapes(rows):
    tokens = torch.empty(rows, LENGTH + 1, dtype=torch.int64)
    return [tokens, torch.empty(rows, LENGTH), torch.empty(rows, LENGTH)]


class Feeder(Actor):
    """One beside each rank of the trainer, so that its batch comes straight from the buffer."""

    def __init__(self, buffer):
        self.buffer = buffer

    @endpoint(propagate=episode_shapes)
    def batch(self, rows):
        return self.buffer.sample.call_one(rows).result()


def clipped_loss(model, tokens, old_chances, advantages):
    chances = model(tokens[:, :-1]).gather(2, tokens[:, 1:, None]).squeeze(2)
    ratio = (chances - old_chances).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def restart_generator(failure):
    if failure.name != "generator":
        return False
    print(f"Restarting: {failure}")
    return failure.actor.restart().result() is None


def train(rounds, width=64, rows=128):
    """Yield each round's results, one for each generator that finished it, and the meshes."""
    with contextlib.ExitStack() as stack:
        shapes = {"dp": 2}, {"gen": 3}, {"store": 1}
        meshes = [stack.enter_context(regent.proc_mesh(**s, device="cpu")) for s in shapes]
        stack.enter_context(regent.supervise(restart_generator))
        trainer, players, store = meshes
        buffer = store.spawn("buffer", ReplayBuffer, capacity=6 * rows)
        generators = players.spawn("generator", Generator, width, buffer)
        feeders = trainer.spawn("feeder", Feeder, buffer)
        with regent.deferred_init():  # Each rank initialises its own share.
            model = Model(width)
        regent.parallelize(model, trainer, fully_shard="dp")
        optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

        for _ in range(rounds):
            weights = {name: regent.RemoteBuffer(p) for name, p in model.named_parameters()}
            games = [generators.slice(gen=k).play.call_one(weights, rows) for k in range(3)]
            results = []
            for game in games:
                with contextlib.suppress(regent.WorkerLostError, regent.ActorError):
                    results.append(game.result())
            if not results:
                raise games[0].exception()
            for handle in weights.values():
                handle.drop()
            for _ in range(2):
                batch = [regent.from_local(t, dp=S(0)) for t in feeders.batch.rref(rows)]
                optimizer.zero_grad()
                clipped_loss(model, *batch).backward()
                optimizer.step()
            yield results, meshes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--width", type=int, default=64, help="of the model")
    parser.add_argument("--rows", type=int, default=128, help="of each rank's batch")
    args = parser.parse_args()
    if min(args.rounds, args.width, args.rows) < 1:
        parser.error("every option must be at least 1")
    before = 0
    for round_, (results, meshes) in enumerate(train(args.rounds, args.width, args.rows), 1):
        reward = sum(reward for reward, _ in results) / len(results)
        traffic = sum(mesh.stats()["bytes_via_controller"] for mesh in meshes)
        print(f"{round_:3}  reward {reward:.2f}  {results[0][1]}  {traffic - before:,} bytes here")
        before = traffic


if __name__ == "__main__":
    main()
