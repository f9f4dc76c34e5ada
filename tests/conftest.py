import os

# The models are tiny, and test processes share few cores: idle threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
