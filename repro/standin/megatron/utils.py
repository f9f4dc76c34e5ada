"""Printing by rank. The stand-in has one process, which is both the first rank and the last."""


def is_last_rank() -> bool:
    return True


def print_rank_0(message: str) -> None:
    print(message, flush=True)


def print_rank_last(message: str) -> None:
    print_rank_0(message)
