"""Ways to reproduce the reported log: a stand-in trainer, and a CPU rig for real forks."""
