"""Types follow memory: through views and writes, into parameters, and out to copies."""

import copy
import io

import pytest
import torch

import regent
from regent import I, P, R, S, SpmdTypeError, V, spmd


def on_tp(*tensors):
    return [spmd.get_axis_local_type(tensor, "tp") for tensor in tensors]


WRITES = {
    "add_": lambda target, value: target.add_(value),
    "view": lambda target, value: target.view(-1).add_(value.view(-1)),
    "setitem": lambda target, value: target.__setitem__(slice(None), value),
    "one row": lambda target, value: target[0].copy_(value[0]),
    "index": lambda target, value: target.__setitem__(torch.tensor([0]), value[:1]),
    "out": lambda target, value: torch.neg(value, out=target),
    "foreach": lambda target, value: torch._foreach_add_([target], [value]),
    "data": lambda target, value: target.data.add_(value),
    "detach": lambda target, value: target.detach().add_(value),
}
writes = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@writes
@pytest.mark.parametrize("kind", [R, I])
def test_a_varying_write_retypes_every_alias(typed, write, kind):
    target = typed((2, 2), tp=kind)
    view, detached = target[1], target.detach()
    write(target, typed((2, 2), tp=V))
    assert on_tp(target, view, detached) == [V, V, V]


@writes
@pytest.mark.parametrize("kind", [R, I])
@pytest.mark.parametrize("value", [V, P])
def test_a_parameter_cannot_come_to_differ_and_stays_untouched(typed, write, kind, value):
    target = typed(torch.empty(2, 2).fill_(1), grad=True, tp=kind)
    with torch.no_grad(), pytest.raises(SpmdTypeError):
        write(target, typed((2, 2), tp=value))
    assert on_tp(target) == [kind]
    assert target.tolist() == [[1, 1], [1, 1]]


def test_a_differentiable_result_cannot_come_to_vary(typed):
    result = typed(2, grad=True) * 2
    with pytest.raises(SpmdTypeError, match="from Replicate to Varying"):
        result[:] = typed(2, tp=V)


@pytest.mark.parametrize("grad", [False, True])
def test_an_invariant_stays_one_when_updated_without_gradients(typed, grad):
    target = typed(2, grad=grad, tp=I)
    with torch.no_grad():
        target.add_(typed(2))
    assert on_tp(target) == [I]


def test_a_varying_tensor_stays_varying_when_part_is_overwritten(typed):
    target = typed(2, tp=V)
    target[0] = typed(())
    assert on_tp(target) == [V]


def test_a_view_cannot_be_summed_again_after_an_all_reduce_in_place(typed):
    terms = typed((2, 2), tp=P)
    view = terms.view(-1)
    spmd.all_reduce(terms, "tp", dst=R, inplace=True)
    assert on_tp(terms, view) == [R, R]
    with pytest.raises(SpmdTypeError):
        spmd.all_reduce(view, "tp", dst=R)


def test_a_write_cannot_falsify_the_type_of_a_cast(typed):
    invariant = typed(2, tp=I)
    cast = spmd.convert(invariant, "tp", src=I, dst=R)
    with pytest.raises(SpmdTypeError, match="shares its memory"):
        cast.add_(typed(2, tp=V))
    del invariant


def test_untouched_zeros_may_collect_terms(typed):
    total = torch.zeros(2)
    total += typed(2, tp=P)
    total += typed(2, tp=P)
    assert on_tp(total) == [P]


@pytest.mark.parametrize("touch", [lambda t: t.add_(1), lambda t: t[0].fill_(1)])
def test_zeros_that_were_written_may_not(typed, touch):
    total = torch.zeros(2)
    touch(total)
    with pytest.raises(SpmdTypeError):
        total += typed(2, tp=P)


@pytest.mark.parametrize("kind", [R, I, V, P, S(0)], ids=str)
@pytest.mark.parametrize(
    "duplicate",
    [
        torch.nn.Parameter,
        lambda t: t.data,
        copy.copy,
        copy.deepcopy,
        lambda t: copy.deepcopy(torch.nn.Parameter(t)),
    ],
    ids=["Parameter", "data", "copy", "deepcopy", "deepcopy of a parameter"],
)
def test_a_duplicate_keeps_the_type(typed, duplicate, kind):
    tensor = typed(2, tp=kind)
    twin = duplicate(tensor)
    assert spmd.get_local_type(twin) == spmd.get_local_type(tensor)
    with spmd.typecheck(local=kind is V):
        assert spmd.get_partition_spec(duplicate(tensor)) == spmd.get_partition_spec(tensor)


def test_a_deep_copy_has_types_of_its_own(typed):
    tensor = typed(2)
    twin = copy.deepcopy(tensor)
    twin.add_(typed(2, tp=V))
    assert on_tp(tensor, twin) == [R, V]


def test_a_deep_copy_of_a_module_is_checked_like_the_original(typed):
    layer = torch.nn.Linear(2, 2)
    spmd.assert_type(list(layer.parameters()), {"dp": R, "tp": I})
    with pytest.raises(SpmdTypeError, match="Invariant"):
        copy.deepcopy(layer)(typed(2, tp=V))


def test_assigning_data_brings_its_type(typed):
    tensor = typed(2)
    tensor.data = typed(2, tp=V)
    assert on_tp(tensor, tensor * 2) == [V, V]


def test_converting_a_module_keeps_its_declarations(typed):
    layer = torch.nn.Linear(2, 2)
    spmd.assert_type(list(layer.parameters()), {"dp": R, "tp": I})
    assert on_tp(*layer.double().parameters()) == [I, I]


@pytest.mark.parametrize("kind", [R, I, V])
def test_a_checkpoint_holds_no_types_and_loads_safely(typed, kind):
    weight = torch.nn.Parameter(typed(torch.empty(2).fill_(3), tp=kind))
    torch.save({"parameter": weight, "tensor": weight.detach()}, file := io.BytesIO())
    file.seek(0)
    with regent.no_mesh.activate():
        loaded = torch.load(file, weights_only=True)
    for tensor in loaded.values():
        assert not spmd.has_local_type(tensor)
        assert tensor.tolist() == [3, 3]
