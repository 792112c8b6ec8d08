"""Ordinary PyTorch programs give, under an active mesh, what they give in one process."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

import regent


def check(mesh, program):
    """Run `program` here and on `mesh`, and compare the last rank's result."""
    torch.manual_seed(1)
    expected = program()
    torch.manual_seed(1)
    with mesh.activate():
        result = program()
    assert_close(regent.fetch_shards(result).result()[-1], expected)


def wave(*shape):
    """Uneven values that need no generator."""
    return torch.arange(1.0, torch.Size(shape).numel() + 1).sin().view(shape)


def filled(model):
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(wave(*parameter.shape).mul(index + 1).sin() / 2)
    return model


def mlp(bias=True):
    return filled(nn.Sequential(nn.Linear(3, 4, bias), nn.Tanh(), nn.Linear(4, 3, bias)))


def train(model, optimizer, steps=3):
    x = wave(5, 3)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return [parameter.detach() for parameter in model.parameters()]


def subclasses(module, base):
    found = (getattr(module, name) for name in module.__all__)
    return [c for c in found if isinstance(c, type) and issubclass(c, base) and c is not base]


DENSE_OPTIMIZERS = [c for c in subclasses(optim, optim.Optimizer) if c is not optim.SparseAdam]


@pytest.mark.parametrize("kind", DENSE_OPTIMIZERS)
def test_every_optimizer(pair, kind):
    def program():
        model = mlp(bias=kind.__name__ != "Muon")
        options = {"max_iter": 2} if kind is optim.LBFGS else {}
        return train(model, kind(model.parameters(), lr=0.05, **options))

    check(pair, program)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
        (optim.SGD, {"momentum": 0.9, "fused": True}),
        (optim.Adam, {"amsgrad": True, "foreach": True}),
        (optim.AdamW, {"fused": True}),
        (optim.Adagrad, {"fused": True}),
        (optim.LBFGS, {"max_iter": 2, "line_search_fn": "strong_wolfe"}),
        *((kind, {"foreach": True}) for kind in (optim.NAdam, optim.ASGD, optim.Rprop)),
    ],
)
def test_optimizer_variants(pair, kind, options):
    def program():
        model = mlp()
        return train(model, kind(model.parameters(), lr=0.05, **options))

    check(pair, program)


def test_sparse_gradients(pair):
    with pair.activate():
        table = nn.Embedding(4, 2, sparse=True)
        before = table.weight.detach().clone()
        table(torch.tensor([1, 2, 2])).sum().backward()
        optim.SparseAdam(table.parameters(), lr=0.5).step()
        moved = (before - table.weight).tolist()
    assert moved == [pytest.approx([step] * 2, abs=1e-5) for step in (0, 0.5, 0.5, 0)]


SCHEDULERS = {
    lr.LambdaLR: lambda o: (lambda step: 0.5**step,),
    lr.MultiplicativeLR: lambda o: (lambda step: 0.5,),
    lr.StepLR: lambda o: (2,),
    lr.MultiStepLR: lambda o: ([1, 2],),
    lr.ConstantLR: lambda o: (0.5, 2),
    lr.LinearLR: lambda o: (),
    lr.ExponentialLR: lambda o: (0.5,),
    lr.SequentialLR: lambda o: ([lr.ConstantLR(o), lr.StepLR(o, 1)], [1]),
    lr.CosineAnnealingLR: lambda o: (4,),
    lr.ChainedScheduler: lambda o: [lr.ConstantLR(o), lr.StepLR(o, 1)],
    lr.ReduceLROnPlateau: lambda o: ("max", 0.5, 0),
    lr.CyclicLR: lambda o: (0.01, 0.1, 2),
    lr.CosineAnnealingWarmRestarts: lambda o: (2,),
    lr.OneCycleLR: lambda o: (0.1, 10),
    lr.PolynomialLR: lambda o: (),
}


@pytest.mark.parametrize("tensor_rate", [False, True])
@pytest.mark.parametrize("kind", subclasses(lr, lr.LRScheduler))
def test_every_scheduler(pair, kind, tensor_rate):
    def program():
        model = mlp()
        rate = torch.tensor(0.1) if tensor_rate else 0.1
        optimizer = optim.SGD(model.parameters(), lr=rate, momentum=0.5)
        arguments = SCHEDULERS[kind](optimizer)
        scheduler = kind(arguments) if kind is lr.ChainedScheduler else kind(optimizer, *arguments)
        for _ in range(3):
            weights = train(model, optimizer, steps=1)
            loss = F.mse_loss(model(wave(5, 3)), wave(5, 3)).detach()
            scheduler.step(*([loss] if kind is lr.ReduceLROnPlateau else []))
        return weights, float(scheduler.get_last_lr()[0])

    check(pair, program)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam, optim.ASGD, optim.Adafactor])
def test_training_resumes_from_a_file(pair, kind):
    def program():
        model, file = mlp(), io.BytesIO()
        optimizer = kind(model.parameters())
        train(model, optimizer)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        saved, model = torch.load(io.BytesIO(file.getvalue())), mlp()
        optimizer = kind(model.parameters())
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        return train(model, optimizer)

    check(pair, program)


def test_adam_does_not_wait_to_read_its_step_count(pair):
    with pair.activate():
        model = mlp()
        optimizer = optim.Adam(model.parameters())
        before = pair.stats()["round_trips"]
        train(model, optimizer)
    assert pair.stats()["round_trips"] == before


def test_clipping_scaling_and_weight_averaging(pair):
    def program():
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        average = optim.swa_utils.AveragedModel(model)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            scaler.scale(model(wave(5, 3)).square().sum()).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            average.update_parameters(model)
        return norm, average.state_dict(), scaler.get_scale()

    check(pair, program)


@pytest.mark.parametrize("convert", [nn.Module.double, lambda m: m.to(torch.bfloat16)])
def test_converting_a_module_keeps_ties_gradients_and_the_optimizer(pair, convert):
    def program():
        model = filled(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
        model[1].weight = model[0].weight
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        model(wave(2, 3)).sum().backward()
        convert(model)
        model(wave(2, 3).to(model[0].weight.dtype)).sum().backward()
        optimizer.step()
        assert model[1].weight is model[0].weight
        return model.state_dict()

    check(pair, program)


def test_a_deep_copy_of_a_module_trains_alone(pair):
    def program():
        model = mlp()
        twin = copy.deepcopy(model)
        assert all(isinstance(parameter, nn.Parameter) for parameter in twin.parameters())
        return train(twin, optim.SGD(twin.parameters(), lr=0.1)), model.state_dict()

    check(pair, program)


def test_masks_and_data_dependent_shapes(pair):
    def program():
        x = wave(3, 4).requires_grad_()
        x[x > 0].square().sum().backward()
        y = x.detach().clone()
        y[y < 0] = 7.0
        y[y > 6] += 1
        return x.grad, y, (x > 0).nonzero(), y.unique(), torch.where(x > 0), x.masked_select(x < 0)

    check(pair, program)


def test_batch_norm_keeps_running_statistics(pair):
    def program():
        layer = nn.BatchNorm1d(3, momentum=None)
        for scale in (1, 2):
            layer(wave(5, 3) * scale).square().sum().backward()
        return layer.state_dict(), layer.eval()(wave(5, 3)).detach(), layer.weight.grad

    check(pair, program)


def test_autocast(pair):
    def program():
        model = mlp()
        with torch.autocast("cpu", torch.bfloat16):
            output = model(wave(5, 3))
            loss = F.mse_loss(output, wave(5, 3))
        loss.backward()
        return output.detach(), loss.detach(), [p.grad for p in model.parameters()]

    check(pair, program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(pair, reentrant):
    with pair.activate():
        x = (torch.ones(64) + pair.rank("dp")).requires_grad_()
        y = checkpoint(lambda t: F.dropout(t, 0.5) * t, x, use_reentrant=reentrant)
        y.sum().backward()
    for value, output, grad in regent.fetch_shards((x, y, x.grad)).result():
        assert 0 < output.count_nonzero() < 64
        assert_close(grad, 4 * value * (output != 0))


def test_double_backward(pair):
    def program():
        model, x = mlp(), wave(5, 3).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.norm().backward()
        return x.grad, [p.grad for p in model.parameters()]

    check(pair, program)


class Squares(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"x": torch.tensor([index, index**2, 1.0]), "y": index % 3}


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_shuffling_data_loader(pair, num_workers):
    def program():
        model = mlp()
        torch.manual_seed(2)  # Workers' draws advance the generator by other amounts.
        for batch in DataLoader(Squares(), batch_size=4, shuffle=True, num_workers=num_workers):
            F.cross_entropy(model(batch["x"]), batch["y"]).backward()
        return [p.grad for p in model.parameters()]

    check(pair, program)


def test_a_data_loader_over_remote_tensors(pair):
    def program():
        data = TensorDataset(wave(6, 3), torch.arange(6))
        parts = torch.utils.data.random_split(data, [4, 2])
        return list(DataLoader(parts[0], batch_size=3, shuffle=True))

    check(pair, program)


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
def test_a_data_loader_process_says_that_it_cannot_read_remote_tensors(pair, start):
    with pair.activate(), pytest.raises(RuntimeError, match="cannot use its parent's remote"):
        list(DataLoader(TensorDataset(wave(6, 3)), num_workers=1, multiprocessing_context=start))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "top_k": 1}])
def test_hugging_face_generate(pair, options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    weights = GPT2LMHeadModel(config).state_dict()

    def program():
        model = GPT2LMHeadModel(config).eval()
        model.load_state_dict(weights)
        return model.generate(torch.tensor([[1, 2]]), max_new_tokens=3, pad_token_id=0, **options)

    check(pair, program)


def test_channel_shuffle_copies_even_if_it_moves_nothing(threads):
    check(threads, lambda: (F.channel_shuffle(x := wave(1, 2, 3), 2).neg_(), x))
