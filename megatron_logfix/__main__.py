"""`python -m megatron_logfix`, the same as the `megatron-logfix` command."""

import sys

from .explain.cli import main

sys.exit(main())
