"""Objects that live on the workers: references, objects, remote classes and modules."""

import copy
import weakref

import pytest
import torch
from torch import nn

import regent
from regent import OpaqueModule, OpaqueObject, OpaqueRef, errors


@pytest.fixture(params=["pair", "threads"])
def mesh(request):
    mesh = request.getfixturevalue(request.param)
    mesh = mesh.slice(tp=0) if "tp" in mesh.names else mesh
    with mesh.activate():
        yield mesh


def on_each(value):
    return regent.fetch_shards(value).result()


def read(ref, function=lambda value: value, **shard):
    return regent.call_on_shard_and_fetch(lambda r: function(r.value), ref, shard=shard).result()


def local_classes():
    """Made in a function, so that they travel by value."""

    class Tally(regent.WorkerRemoteClass):
        def __init__(self, start=0.0, registry=None):
            self.total, self.calls = torch.tensor(start), 0
            if registry is not None:
                registry.value.add(self)

        def add(self, x, scale=1):
            self.total, self.calls = self.total + x.sum() * scale, self.calls + 1
            return self.total

        def count(self):
            return self.calls

        def history(self):
            return torch.arange(self.calls)

        def check(self, rank):
            if rank == 1:
                raise KeyError("only on one rank")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.norm, self.unused = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(2, 1)
            self.tied = nn.Linear(3, 3, bias=False)
            self.tied.weight = self.value.weight
            self.frozen = nn.Parameter(torch.rand(3), requires_grad=False)
            self.register_buffer("calls", torch.zeros(()), persistent=False)

        def forward(self, x, *, shift=None):
            self.calls = self.calls + 1
            h = self.tied(self.norm(self.value(x)).tanh()) * self.frozen
            if x.sum().item() > -1e9 and shift is not None:  # Python that needs real data.
                h = h + shift["by"]
            return {"h": h, "best": h.argmax(1), "spare": h.exp()}

        def halve(self):
            self.calls /= 2
            return self.training

    return Tally, Net


Tally, Net = local_classes()


class Predicted(OpaqueObject):
    @regent.opaque_method
    def add(self, x, scale=1):
        return x.new_empty(self.shape)


class Forwarded(regent.ControllerRemoteClass):
    def __init__(self, *args):
        super().__init__(Tally, *args)

    @regent.remote_method(propagate="cached")
    def add(self, x): ...

    @regent.ControllerRemoteClass.remote_method
    def count(self): ...


def test_a_reference_keeps_each_ranks_own_state_between_calls(mesh):
    refs = regent.remote(lambda m: {"log": OpaqueRef([m.rank("dp")])})(mesh)
    for step in range(3):
        regent.remote(lambda r, s: r["log"].value.append(s), propagate="inspect")(refs, step)
    assert read(refs["log"], dp=1) == [1, 0, 1, 2]
    regent.remote(lambda r: setattr(r, "value", "new"))(refs["log"])
    assert read(refs["log"]) == "new"


def test_the_controller_can_neither_read_nor_write_nor_make_a_reference(mesh):
    ref = regent.remote(lambda: OpaqueRef(1))()
    with pytest.raises(RuntimeError, match="is on the workers"):
        ref.value  # noqa: B018
    with pytest.raises(RuntimeError, match="is on the workers"):
        ref.value = 2
    with regent.no_mesh.activate(), pytest.raises(TypeError, match="come from a remote function"):
        regent.remote(print)(OpaqueRef(1))


@pytest.mark.parametrize("how", ["release", "drop"])
@pytest.mark.parametrize("kind", ["reference", "object", "class"])
def test_letting_go_of_the_handle_frees_the_state(mesh, kind, how):
    alive = regent.remote(lambda: OpaqueRef(weakref.WeakSet()))()
    make = {
        "reference": regent.remote(lambda *args: OpaqueRef(Tally(*args))),
        "object": lambda *args: OpaqueObject(Tally, *args),
        "class": Forwarded,
    }
    handle = make[kind](0.0, alive)
    assert read(alive, len) == 1
    if how == "drop":
        handle.drop()
        with pytest.raises(errors.DroppedError):
            read(handle)
    else:
        del handle
    assert read(alive, len) == 0


def test_a_reference_belongs_to_its_mesh(grid, pair):
    with pair.activate():
        ref = regent.remote(lambda: OpaqueRef(1))()
    with pytest.raises(errors.WrongMeshError):
        regent.remote(lambda r, t: None)(ref, grid.rank("tp"))


def test_methods_return_values_whose_shape_follows_the_state(mesh):
    tally = OpaqueObject(Tally, start=10.0)
    for calls in (1, 2):
        total = tally.call_method("add", mesh.rank("dp"), scale=2)
        assert on_each(total) == [10, 10 + 2 * calls]
        assert tally.call_method("count") == calls
        assert tally.call_method("history").shape == (calls,)
    assert tally.call_method_on_shard_and_fetch("add", torch.ones(2), shard={"dp": 1}).get() == 16


def test_an_opaque_method_never_waits_and_sees_the_wrappers_own_attributes(mesh):
    trips = mesh.stats()["round_trips"]
    tally = Predicted(Tally)
    tally.shape = ()
    total = tally.add(torch.ones(3), scale=2)
    assert mesh.stats()["round_trips"] == trips
    assert on_each(total) == [6, 6]
    assert read(tally, lambda real: hasattr(real, "shape")) is False


def test_a_constructor_may_be_a_dotted_path(mesh):
    counter = OpaqueObject("collections.Counter", "aab")
    assert counter.call_method("most_common", 1) == [("a", 2)]


def test_a_remote_class_forwards_construction_and_calls(mesh):
    tally = Forwarded(1.0)
    totals = [tally.add(torch.ones(2)) for _ in range(3)]
    assert regent.inspect(totals) == [3, 5, 7]
    assert tally.count() == 3


@pytest.mark.parametrize("how", ["on all ranks", "on one rank", "by its argument", "constructor"])
def test_a_failed_call_poisons_the_object_on_every_rank_and_no_other(mesh, how):
    rank, other = mesh.rank("dp"), OpaqueObject(Tally)
    tally = OpaqueObject(lambda r: Tally().check(r) or Tally(), rank * (how == "constructor"))
    if how == "on all ranks":
        tally.call_method("check", rank, propagate="inspect")
    elif how == "on one rank":
        tally.call_method_on_shard_and_fetch("check", 1, shard={"dp": 1})
    elif how == "by its argument":
        bad = regent.remote(lambda r: Tally().check(r) or r + 1, propagate=torch.empty_like)(rank)
        tally.call_method("add", bad, propagate="inspect")
    with pytest.raises(regent.RemoteError, match=r"rank dp=1: KeyError: 'only on one rank'"):
        tally.call_method_on_shard_and_fetch("count", shard={"dp": 0}).result()
    assert other.call_method("count") == 0


def test_a_recording_repeats_a_method_call(mesh):
    tally = Predicted(Tally)
    tally.shape = ()
    step = regent.compile(lambda x: tally.add(x) * 2)
    assert regent.inspect([step(torch.ones(3)) for _ in range(4)]) == [6, 12, 18, 24]
    step = regent.compile(lambda x: tally.call_method("add", x, propagate="cached"))
    assert regent.inspect([step(torch.ones(3)) * 1 for _ in range(4)]) == [15, 18, 21, 24]


def twins():
    opaque = OpaqueModule(Net)
    with regent.no_mesh.activate():
        plain = Net()
        plain.load_state_dict(regent.inspect(opaque.state_dict()))
    return opaque, plain


def test_a_module_shows_the_real_ones_names_ties_and_flags(mesh):
    opaque, plain = twins()
    for listing in ("named_parameters", "named_buffers"):
        seen, wanted = (
            [(name, t.shape, t.requires_grad) for name, t in getattr(module, listing)()]
            for module in (opaque, plain)
        )
        assert seen == wanted
    assert list(opaque.state_dict()) == list(plain.state_dict())
    assert opaque.tied.weight is opaque.value.weight
    assert all(a is b for a, b in zip(opaque.parameters(), opaque.parameters(), strict=True))
    with torch.no_grad():
        opaque.value.bias.fill_(7)
    assert read(opaque, lambda real: real.value.bias.tolist()) == [7, 7, 7]
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(opaque)


def predicted(x, shift):
    return {"h": x, "best": x.argmax(1), "spare": x.clone()}


def train(module, batches, **options):
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    for batch in batches:
        x, by = (torch.zeros(shape).add(batch).requires_grad_() for shape in [(4, 3), (2, 4, 3)])
        optimizer.zero_grad()
        once = module(x * 2, shift={"by": by[0]}, **options)["h"].relu_()
        result = module(once, shift={"by": by[1]}, **options)
        result["h"].square().mean().backward()
        grads = {
            name: torch.zeros_like(p) if p.grad is None and type(module) is Net else p.grad
            for name, p in module.named_parameters()
            if p.requires_grad
        }
        optimizer.step()
        yield result, x.grad, by.grad, grads, module.state_dict(), module.calls


def predicted_from(net, x, shift):
    assert net.tied.weight is net.value.weight
    return predicted(net.value.bias + x, shift)


@pytest.mark.parametrize(
    "propagator",
    [
        lambda self, x: x.new_empty(len(x), len(self.bias)),
        lambda layer, x: nn.functional.linear(x, *layer.parameters()),
        lambda module, *xs: xs[0] @ module.weight.T,
        lambda x, width=2: x[:, :width],
        lambda *xs: xs[0][:, :2],
    ],
    ids=["self", "one more", "named", "a default", "variadic"],
)
def test_a_propagator_may_take_the_module(mesh, propagator):
    layer, x = OpaqueModule(nn.Linear, 3, 2), torch.ones(4, 3)
    before = mesh.stats()["round_trips"]
    (y := layer(x, propagator=propagator)).sum().backward()

    assert mesh.stats()["round_trips"] == before
    torch.testing.assert_close(*regent.inspect([y, x @ layer.weight.T + layer.bias]))
    assert regent.inspect(layer.bias.grad).tolist() == [4, 4]


def test_a_propagator_s_module_has_the_mode_and_attributes_and_cannot_be_called(mesh):
    norm, x, seen = OpaqueModule(nn.BatchNorm1d, 3).eval(), torch.ones(4, 3), []
    norm.note = "kept here"

    def propagator(self, x):
        seen.append((self.training, self.note, self.running_mean.shape))
        return x

    assert regent.inspect(norm(x, propagator=propagator)).shape == (4, 3)
    assert seen == [(False, "kept here", (3,))]
    with pytest.raises(TypeError, match="cannot call the module"):
        norm(x, propagator=lambda self, x: self(x))
    assert regent.inspect(norm.weight).tolist() == [1, 1, 1]


def test_a_method_s_propagator_may_take_the_object(mesh):
    layer = OpaqueObject(nn.Identity)
    layer.shape = (2,)
    y = layer.call_method("forward", torch.ones(2), propagate=lambda self, x: x.view(self.shape))
    assert regent.inspect(y).tolist() == [1, 1]


@pytest.mark.parametrize(
    "options",
    [{}, {"propagator": predicted}, {"propagator": predicted_from}],
    ids=["inferred", "told", "told from the module"],
)
def test_training_a_module_matches_an_ordinary_one(mesh, options):
    opaque, plain = twins()
    with regent.no_mesh.activate():
        batches = torch.randn(3, 4, 3).unbind()
        expected = [copy.deepcopy(regent.inspect(step)) for step in train(plain, batches)]
    for step, wanted in zip(train(opaque, batches, **options), expected, strict=True):
        torch.testing.assert_close(regent.inspect(step, dp=1), wanted)


def test_after_its_first_call_a_module_never_waits_and_keeps_no_graph(mesh):
    opaque, x = OpaqueModule(nn.Linear, 3, 2), torch.ones(4, 3)
    history = []
    for _ in range(3):
        loss = opaque(x).sum()
        loss.backward()
        history.append({name: mesh.stats()[name] for name in ("round_trips", "live_tensors")})
    assert history[0] == history[2]
    assert regent.inspect(opaque.bias.grad).tolist() == [12, 12]


def test_a_submodule_has_a_mode_of_its_own(mesh):
    opaque = OpaqueModule(lambda: nn.Sequential(nn.Dropout(1.0).eval()))
    assert opaque(torch.ones(1)).item() == 1
    opaque.train()
    assert opaque(torch.ones(1)).item() == 0
    opaque.get_submodule("0").eval()
    assert opaque(torch.ones(1)).item() == 1


def test_a_module_follows_eval_freezing_and_loading(mesh):
    opaque, plain = twins()
    with regent.no_mesh.activate():
        x, plain = torch.randn(4, 3), Net().eval()
        plain.value.requires_grad_(False)
        plain(x)["h"].sum().backward()
    opaque.load_state_dict(plain.state_dict())
    opaque.eval().value.requires_grad_(False)
    opaque(x)["h"].sum().backward()
    torch.testing.assert_close(regent.inspect(opaque.norm.weight.grad), plain.norm.weight.grad)
    assert opaque.value.weight.grad is None
    assert opaque.call_method("halve") is False
    assert regent.inspect(opaque.calls) == 0.5
    with torch.no_grad():
        assert not opaque(x)["h"].requires_grad


def test_a_modules_graph_obeys_autograds_rules(mesh):
    opaque = OpaqueModule(nn.Linear, 3, 2)
    loss = opaque(torch.ones(1, 3)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert regent.inspect(opaque.bias.grad).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = opaque(torch.ones(1, 3)).sum()
    with torch.no_grad():
        opaque.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_that_was_replaced_is_reported(mesh):
    opaque = OpaqueModule(nn.Linear, 3, 2).double()
    with pytest.raises(regent.RemoteError, match="weight has been replaced"):
        opaque(torch.ones(1, 3))


def test_a_recording_replays_a_modules_forward_and_backward(mesh):
    opaque = OpaqueModule(nn.Linear, 3, 2)

    def step(x):
        opaque(x).sum().backward()

    step(torch.ones(1, 3))
    compiled = regent.compile(step)
    for scale in (2, 3, 4):
        compiled(torch.ones(1, 3) * scale)
    assert regent.inspect(opaque.weight.grad).tolist() == [[10] * 3] * 2


@pytest.mark.parametrize("when", ["first", "last"])
def test_a_recording_may_release_a_tensor_of_another_kind_of_mesh(pair, threads, when):
    foreign = [threads.process_idx() for _ in range(2)]

    @regent.compile
    def step(x):
        if when == "first":
            foreign.clear()
        y = x + 1
        foreign.clear()
        return y

    before = threads.stats()["live_tensors"]
    assert on_each(step(pair.process_idx() * 0)) == [1, 1]
    assert threads.stats()["live_tensors"] <= before - 2


def test_a_write_to_an_argument_of_an_earlier_call_raises(pair):
    class Adder:
        def __init__(self, total):
            self.total = total.detach()

        def add(self, amount, *_):
            self.total += amount

    with pair.activate():
        total, rank = torch.zeros(2), pair.rank()
        regent.OpaqueObject(Adder, torch.zeros(2)).call_method("add", rank)
        adder = regent.OpaqueObject(Adder, total)
        adder.call_method("add", rank, total)
        with pytest.raises(regent.RankMismatchError):
            total.tolist()
        with pytest.raises(regent.RemoteError, match="kept from an earlier call"):
            adder.call_method("add", rank)
