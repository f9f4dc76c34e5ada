"""`megatron-logfix explain`: log text -> `reading` -> runs of step records -> `rules` -> a diagnosis.

Nothing here imports torch, and only `plot` needs more than the standard library.
"""
