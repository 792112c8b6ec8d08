"""``python -m regent`` is the ``regent`` command."""

import sys

from regent._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
