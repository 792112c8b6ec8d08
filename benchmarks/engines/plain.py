"""PyTorch in one process, from which the other engines derive."""

import contextlib

import torch

WORKERS = 2
#: The mesh on which planning is timed.
CUBE = {"x": 2, "y": 2, "z": 2}


class Plain:
    """Eager PyTorch in this process, with the one thread that each worker gets."""

    #: The processes that hold the tensors, where they are not this one.
    pids = ()
    device = "cpu"

    def __init__(self, stack: contextlib.ExitStack, device="cpu"):
        torch.set_num_threads(1)
        self.device = device

    def active(self):
        return contextlib.nullcontext()

    def ones(self, *shape):
        with self.active():
            return torch.ones(shape)

    def fetch(self, tensor):
        return tensor

    def wait(self):
        """Return when every rank has finished its queued work."""
        if self.device == "cuda":
            torch.cuda.synchronize()

    def stats(self):
        return {}

    def compile(self, function):
        return function

    def average_gradients(self, model):
        pass

    def data_parallel(self, model, blocks, fully_shard):
        return model.to(self.device)

    def tensor_parallel_transformer(self, model, blocks):
        """A Llama or BERT with its blocks split, and a function that gives it a whole tensor."""
        return model.to(self.device), self.split_rows

    def pretrained(self, folder, parallelism):
        """The model, how many processes share a `Trainer`'s batch, and that one's arguments."""
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(folder), 1, {}

    def before_trainer(self, arguments):
        pass

    def split_rows(self, batch):
        return batch.to(self.device, non_blocking=True)

    def loss_weight(self, targets):
        """What to multiply the loss by, if anything, when the rows have so many `targets` each."""
        return None

    def mean_over_ranks(self, loss):
        """The whole batch's loss, given the number that this process read."""
        return loss

    def next_request(self, stream):
        """A line of `stream`, which is empty at the end."""
        return stream.readline()
