"""Every use of a private PyTorch API, so that a new release has one package to break."""

from regent._base.torch_private.autograd import *
from regent._base.torch_private.checkpoints import *
from regent._base.torch_private.construction import *
from regent._base.torch_private.dataless import *
from regent._base.torch_private.dispatch import *
from regent._base.torch_private.distributed import *
from regent._base.torch_private.dtensors import *
from regent._base.torch_private.memory import *
from regent._base.torch_private.modules import *
from regent._base.torch_private.operators import *
from regent._base.torch_private.pytrees import *
from regent._base.torch_private.tensors import *
