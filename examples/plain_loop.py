"""A plain PyTorch loop under `Guard`. The batch of step 12 holds a NaN; the run skips it and goes on."""

import torch

from megatron_logfix import Guard

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
guard = Guard(model, optimizer, max_norm=1.0)

for iteration in range(1, 41):
    inputs = torch.randn(64, 8)
    targets = inputs[:, :1] - inputs[:, 1:2]
    if iteration == 12:
        inputs[3, 5] = float("nan")

    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    guard.step(loss)  # in place of clip_grad_norm_, optimizer.step and zero_grad
    if iteration % 10 == 0:
        print(guard.line())
