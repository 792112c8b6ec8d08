import random as python_random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import regent
from regent import R, V, random


def draws(tensor):
    return [tuple(value.tolist()) for value in regent.fetch_shards(tensor).result()]


def pattern(tensor):
    """For each rank, the first rank that drew the same."""
    found = draws(tensor)
    return [found.index(value) for value in found]


@pytest.fixture(params=["grid", "threads"])
def mesh(request):
    mesh = request.getfixturevalue(request.param)
    with mesh.activate():
        yield mesh


def sample():
    return torch.cat([torch.rand(4), regent.remote(lambda: torch.randn(4))(), torch.randperm(9)])


@pytest.mark.parametrize("seed", [torch.manual_seed, random.manual_seed])
def test_a_seed_gives_all_ranks_the_same_draws_again(mesh, seed):
    seed(5)
    first, second = sample(), sample()
    seed(5)
    assert draws(sample()) == draws(first) != draws(second)
    assert pattern(first) == [0, 0, 0, 0]


def test_states_restore_draws_and_making_one_disturbs_nothing(mesh):
    state = random.get_state()
    expected = draws(sample())
    random.set_state(state)
    other = random.new_state(mesh.process_idx())
    assert draws(sample()) == expected
    random.set_state(other)
    assert pattern(sample()) == [0, 1, 2, 3]
    random.set_state(state)
    assert draws(sample()) == expected


def test_a_seed_tensor_decides_which_ranks_differ(mesh):
    random.manual_seed(mesh.rank("tp") + 42)
    state, first = random.get_state(), torch.rand(4)
    assert (pattern(first), regent.type_of(first)) == ([0, 1, 0, 1], {"dp": R, "tp": V})
    random.set_state(state)
    assert draws(torch.rand(4)) == draws(first)


def test_torch_manual_seed_undoes_per_rank_seeds(mesh):
    torch.manual_seed(42)
    expected = draws(sample())
    random.manual_seed(mesh.process_idx() + 42)
    sample()
    torch.manual_seed(42)
    assert draws(sample()) == expected


def test_a_fresh_seed_is_returned(mesh):
    seed = random.seed()
    expected = draws(torch.rand(4))
    random.manual_seed(seed)
    assert draws(torch.rand(4)) == expected
    assert random.seed() != seed
    random.manual_seed(2**64 - 1)
    assert torch.initial_seed() == 2**64 - 1


def test_draws_differ_where_the_operand_varies(mesh):
    ones = torch.ones(64)
    assert pattern(F.dropout(ones)) == [0, 0, 0, 0]
    assert pattern(F.dropout(ones + 0 * mesh.rank("dp"))) == [0, 0, 2, 2]
    with random.per_rank("tp"):
        assert pattern(torch.rand(4)) == [0, 1, 0, 1]
    with random.per_rank():
        assert pattern(sample()) == [0, 1, 2, 3]
    assert pattern(torch.rand(4)) == [0, 0, 0, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_per_rank_draws_or_refuses(mesh, reentrant):
    x = torch.ones(64, requires_grad=True)
    y = checkpoint(random.per_rank()(F.dropout), x, use_reentrant=reentrant)
    y.sum().backward()
    assert draws(x.grad) == draws(y)
    assert pattern(y) == [0, 1, 2, 3]
    with random.per_rank():
        y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="inside the checkpointed function"):
        y.sum().backward()


def test_a_generator_argument_is_used_and_advanced(mesh):
    generator, state = torch.Generator().manual_seed(3), torch.get_rng_state()
    first, second = (torch.rand(4, generator=generator) for _ in range(2))
    assert draws(torch.rand(4, generator=generator.manual_seed(3))) == draws(first) != draws(second)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_state_survives_a_file(pair, tmp_path):
    with pair.activate():
        random.manual_seed(pair.rank("dp"))
        torch.save(random.get_state(), tmp_path / "state")
        expected = draws(torch.rand(4))
        torch.manual_seed(1)
        random.set_state(torch.load(tmp_path / "state", weights_only=False))
        assert draws(torch.rand(4)) == expected


def test_bad_seeds_and_states(pair):
    for seed in (1.5, pair.rank("dp") / 2, pair.rank("dp").expand(2)):
        with pytest.raises(TypeError, match="must be an integer"):
            random.manual_seed(seed)
    with pytest.raises(TypeError, match="expected a state"):
        random.set_state(torch.get_rng_state())


def test_make_deterministic_reaches_the_workers(grid):
    enabled = regent.remote(lambda: torch.are_deterministic_algorithms_enabled())
    with regent.proc_mesh(dp=1, device="cpu") as mesh, mesh.activate():
        assert not enabled()
        random.make_deterministic()
        assert enabled()
    with pytest.raises(ValueError, match="no mesh is active"):
        random.make_deterministic()


def test_python_and_numpy_draw_from_the_scripts_seed(grid, threads):
    uniform, normal = python_random.uniform, np.random.normal  # As after ``from ... import``.

    @regent.remote
    def draw(*_):
        numbers = [python_random.random(), uniform(0, 1), np.random.rand(), normal()]
        return torch.tensor([*numbers, torch.rand(())], dtype=torch.float64)

    def draws(mesh, stream, seed):
        torch.manual_seed(seed)
        with mesh.activate(), stream.activate():
            results = [draw(), draw(), draw(mesh.rank("dp"))]
        return torch.stack([*map(torch.stack, regent.fetch_shards(results).result())])

    before = python_random.random, python_random.getstate(), np.random.get_state()[1].tolist()
    main, side = regent.get_active_stream(), regent.Stream("side")
    drawn = draws(grid, main, 1)  # By rank, call and generator.
    assert (drawn[0, :2] == drawn[:, :2]).all()
    assert len(drawn[0].unique()) == drawn[0].numel()
    assert torch.equal(drawn[0, 2], drawn[1, 2])
    assert (drawn[0, 2] != drawn[2, 2]).all()
    assert (draws(grid, main, 2) != drawn).all()
    for mesh, stream in [(grid, main), (grid, side), (threads, main)]:
        assert torch.equal(draws(mesh, stream, 1)[..., :4], drawn[..., :4])
    assert before == (
        python_random.random,
        python_random.getstate(),
        np.random.get_state()[1].tolist(),
    )
