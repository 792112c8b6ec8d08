import os
import sys

# Both are read on import. A process that has started CUDA cannot be forked.
os.environ |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}

from tests.zoo.command import main

sys.exit(main())
