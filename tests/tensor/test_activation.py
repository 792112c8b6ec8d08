import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import regent
from regent import no_mesh


def home():
    """The mesh that a new tensor lands on, or None."""
    return getattr(torch.zeros(2), "mesh", None)


def test_activation_starts_at_the_call_and_ends_at_deactivate(grid):
    grid.activate()
    assert home() == regent.get_active_mesh() == grid
    grid.deactivate()
    assert home() is None
    with pytest.raises(ValueError, match="no mesh is active"):
        regent.get_active_mesh()
    with pytest.raises(RuntimeError, match="not active"):
        grid.deactivate()


def test_activations_nest_and_survive_exceptions(grid, pair):
    with grid.activate():
        with pytest.raises(ZeroDivisionError), pair.activate():
            with no_mesh.activate():
                assert home() is None
            assert home() == pair
            raise ZeroDivisionError
        assert home() == grid
    assert home() is None


def test_activations_may_end_out_of_order(grid, pair):
    with grid.activate(), pair.activate():
        grid.deactivate()
        assert home() == pair
    assert home() is None


@pytest.mark.parametrize(
    "factory",
    [
        lambda: torch.tensor([[1, 2]]),
        lambda: torch.as_tensor([1.5j]),
        lambda: torch.arange(0.0, 1.0, 0.25),
        lambda: torch.full((2,), True, device="cpu"),
        lambda: torch.Tensor(2, 2).fill_(1),
        lambda: torch.LongTensor([3]),
        lambda: torch.nn.LayerNorm(3).weight,
    ],
)
def test_factories_allocate_on_the_active_mesh(pair, factory):
    with pair.activate():
        tensor = factory()
    assert tensor.mesh == pair
    torch.testing.assert_close(regent.inspect(tensor, dp=1), factory())


def test_other_operators_stay_with_their_inputs(grid, pair):
    tensor, plain = pair.rank("dp"), torch.ones(2)
    with grid.activate():
        assert (tensor + 1).mesh == torch.ones_like(tensor).mesh == tensor.new_ones(3).mesh == pair
        assert type(plain + 1) is torch.Tensor
        assert torch.empty(2, device="meta").is_meta


def test_each_thread_has_its_own_mesh(grid, pair):
    def elsewhere():
        before = home()
        with pair.activate():
            return before, home()

    with grid.activate(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(elsewhere).result() == (None, pair)
        assert pool.submit(contextvars.copy_context().run, elsewhere).result() == (None, pair)
        assert home() == grid


def test_each_task_has_its_own_mesh(grid, pair):
    async def task(mesh, barrier):
        with mesh.activate():
            await barrier.wait()
            found = home()
            await barrier.wait()
        return found

    async def main():
        barrier = asyncio.Barrier(3)
        return await asyncio.gather(*(task(mesh, barrier) for mesh in (grid, pair, no_mesh)))

    assert asyncio.run(main()) == [grid, pair, None]
    assert home() is None


def test_a_task_that_outlives_a_block_gets_the_enclosing_mesh(grid, pair):
    with grid.activate():
        with pair.activate():
            task = contextvars.copy_context()
        assert task.run(home) == grid


def test_a_task_cannot_deactivate_its_parents_mesh(grid):
    with grid.activate():
        task = contextvars.copy_context()
        task.run(grid.deactivate)
        assert (task.run(home), home()) == (None, grid)
    assert home() is None


def test_closing_a_mesh_deactivates_it():
    with regent.local_proc_mesh(dp=1) as mesh:
        mesh.activate()
    assert home() is None
    with pytest.raises(RuntimeError, match="closed"):
        mesh.activate()
