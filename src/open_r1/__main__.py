"""`python -m open_r1 COMMAND`, and so `torchrun -m open_r1 COMMAND`."""

import sys

from open_r1.cli import main

sys.exit(main())
