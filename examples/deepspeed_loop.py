"""A plain DeepSpeed loop with the patch. The batch of step 12 holds a NaN; the run skips it and goes on.

torchrun --standalone --nproc-per-node 1 examples/deepspeed_loop.py
"""

import deepspeed
import torch

import megatron_logfix

megatron_logfix.install()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
config = {
    "train_micro_batch_size_per_gpu": 64,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    "steps_per_print": 1000,
}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.02), config=config
)
torch.manual_seed(engine.global_rank)

for iteration in range(1, 41):
    inputs = torch.randn(64, 8, dtype=torch.bfloat16, device=engine.device)
    targets = inputs[:, :1] - inputs[:, 1:2]
    if iteration == 12 and engine.global_rank == 0:
        inputs[3, 5] = float("nan")

    loss = torch.nn.functional.mse_loss(engine(inputs), targets)
    engine.backward(loss)
    engine.step()
    if iteration % 10 == 0 and engine.global_rank == 0:
        norm, skipped = float(engine.get_global_grad_norm()), engine.skipped_steps
        print(f"step {iteration} | loss: {loss.item():.4f} | grad norm: {norm:.3f} | skipped: {skipped}")
