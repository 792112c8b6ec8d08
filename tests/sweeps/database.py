"""PyTorch's OpInfo entries, made cheap to sample."""

import torch

# Importing these forbids assignments to ``torch.backends`` flags, which other tests make.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo import core

__all__ = ["op_db"]

# Each request for samples reads the source of the whole stack, in search of a unittest case to
# report them to. There is none here, and under xdist the searches take minutes.
core.extract_test_fn = common_utils.extract_test_fn = lambda: None
