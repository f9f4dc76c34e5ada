"""A stand-in, not Megatron: one process with the seams and the faults of Megatron-DeepSpeed at b5039dd7.

Names and signatures follow that fork, so that the patch meets here what it meets there. Each of the
fork's faults is kept on purpose, and marked "Fault".
"""

from .global_vars import get_args, get_num_microbatches, get_tensorboard_writer, get_timers
from .utils import is_last_rank, print_rank_0, print_rank_last

__all__ = [
    "get_args",
    "get_num_microbatches",
    "get_tensorboard_writer",
    "get_timers",
    "is_last_rank",
    "print_rank_0",
    "print_rank_last",
]
