"""The training loop and its log line."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .arguments import parse_args
from .checkpointing import load_checkpoint, save_checkpoint
from .global_vars import (
    get_args,
    get_num_microbatches,
    get_tensorboard_writer,
    get_timers,
    set_global_variables,
)
from .optimizer import get_megatron_optimizer
from .optimizer_param_scheduler import OptimizerParamScheduler
from .schedules import get_forward_backward_func
from .utils import print_rank_0, print_rank_last

# The fork keeps these counts in `total_loss_dict`, beside the sums of the losses.
_APPLIED, _SKIPPED, _NAN = _COUNTS = ("advanced iterations", "skipped iterations", "nan iterations")


def pretrain(
    train_valid_test_dataset_provider: Callable[..., Any],
    model_provider: Callable[..., Any],
    model_type: Any,
    forward_step_func: Callable[..., Any],
    process_non_loss_data_func: None = None,
    extra_args_provider: Callable[..., Any] | None = None,
) -> None:
    args = parse_args(extra_args_provider)
    set_global_variables(args)
    print_rank_0(f"This is a stand-in for Megatron-DeepSpeed, training on {args.device}.")
    torch.manual_seed(args.seed)
    model, optimizer, scheduler = setup_model_and_optimizer(model_provider, model_type)
    batches, _, _ = build_train_valid_test_data_iterators(train_valid_test_dataset_provider)
    try:
        iteration = train(forward_step_func, model, optimizer, scheduler, batches, None, None)
    finally:
        if get_tensorboard_writer():
            get_tensorboard_writer().close()
    if args.save:
        save_checkpoint(iteration, model, optimizer, scheduler)


def setup_model_and_optimizer(
    model_provider_func: Callable[..., Any], model_type: Any
) -> tuple[list[Any], Any, OptimizerParamScheduler]:
    args = get_args()
    model = [model_provider_func(pre_process=True, post_process=True).to(args.device, args.params_dtype)]
    model[0].config = SimpleNamespace(grad_scale_func=None, timers=None)
    optimizer = get_megatron_optimizer(model)
    samples = args.train_iters * args.global_batch_size
    scheduler = OptimizerParamScheduler(optimizer, args.lr, args.min_lr, samples)
    args.iteration = load_checkpoint(model, optimizer, scheduler) if args.load else 0
    return model, optimizer, scheduler


def build_train_valid_test_data_iterators(
    build_train_valid_test_datasets_provider: Callable[..., Any],
) -> tuple[Iterator[Any], None, None]:
    args = get_args()
    samples = args.train_iters * args.global_batch_size
    dataset, _, _ = build_train_valid_test_datasets_provider([samples, 0, 0])
    unseen = range(args.consumed_train_samples, samples)
    # With a generator of its own, the loader leaves a resumed run's random state alone.
    loader = DataLoader(dataset, args.micro_batch_size, sampler=unseen, generator=torch.Generator())
    return iter(loader), None, None


def train(
    forward_step_func: Callable[..., Any],
    model: list[Any],
    optimizer: Any,
    opt_param_scheduler: OptimizerParamScheduler,
    train_data_iterator: Iterator[Any],
    valid_data_iterator: None,
    process_non_loss_data_func: None,
) -> int:
    args = get_args()
    # Fault, on request: the fork hands the scaling function to a config that the model does not use.
    config = SimpleNamespace() if args.never_scale_loss else model[0].config
    config.grad_scale_func = optimizer.scale_loss
    totals: dict[str, Any] = {}
    get_timers()("interval-time").start()
    for iteration in range(args.iteration + 1, args.train_iters + 1):
        args.curr_iteration = iteration - 1
        losses, skipped, norm, zeros = train_step(
            forward_step_func, train_data_iterator, model, optimizer, opt_param_scheduler, config
        )
        args.iteration = iteration
        args.consumed_train_samples += args.global_batch_size
        args.consumed_train_tokens += args.global_batch_size * args.seq_length
        rate, scale = optimizer.param_groups[0]["lr"], optimizer.get_loss_scale().item()
        training_log(
            losses, totals, rate, iteration, scale, False, skipped, norm, None, zeros, model, optimizer
        )

        leaving = args.exit_interval and iteration % args.exit_interval == 0
        if args.save and (leaving or args.save_interval and iteration % args.save_interval == 0):
            save_checkpoint_and_time(iteration, model, optimizer, opt_param_scheduler)
        if leaving:
            sys.exit()
    return args.iteration


def train_step(
    forward_step_func: Callable[..., Any],
    data_iterator: Iterator[Any],
    model: list[Any],
    optimizer: Any,
    opt_param_scheduler: OptimizerParamScheduler,
    config: Any,
) -> tuple[dict[str, Any], int, float | None, float | None]:
    args, timers = get_args(), get_timers()
    optimizer.zero_grad()
    timers("forward-backward").start()
    reports = get_forward_backward_func()(
        forward_step_func=forward_step_func,
        data_iterator=data_iterator,
        model=model,
        num_microbatches=get_num_microbatches(),
        seq_length=args.seq_length,
        micro_batch_size=args.micro_batch_size,
        forward_only=False,
    )
    timers("forward-backward").stop()
    timers("optimizer").start()
    applied, norm, zeros = optimizer.step(args, timers)
    timers("optimizer").stop()
    if applied:
        opt_param_scheduler.step(increment=args.global_batch_size)
    losses = {key: sum(report[key] for report in reports) / len(reports) for key in reports[0]}
    return losses, int(not applied), norm, zeros


def training_log(
    loss_dict: dict[str, Tensor],
    total_loss_dict: dict[str, Any],
    learning_rate: float,
    iteration: int,
    loss_scale: float | None,
    report_memory_flag: bool,
    skipped_iter: int,
    grad_norm: float | None,
    params_norm: float | None,
    num_zeros_in_grad: float | None,
    model: Any = None,
    optimizer: Any = None,
) -> bool:
    args, totals = get_args(), total_loss_dict
    for count in _COUNTS:
        totals.setdefault(count, 0)
    if skipped_iter:
        totals[_SKIPPED] += 1
        # Fault: only a step that was skipped can count as a NaN iteration.
        totals[_NAN] += any(not loss.isfinite().all() for loss in loss_dict.values())
    else:
        totals[_APPLIED] += 1
        for key, loss in loss_dict.items():
            totals[key] = loss + totals.get(key, 0.0)

    writer = get_tensorboard_writer()
    if writer:
        scalars: dict[str, Any] = {f"lm-loss-training/{key}": loss for key, loss in loss_dict.items()}
        scalars.update({"loss-scale/loss-scale": loss_scale, "grad-norm/grad-norm": grad_norm})
        for tag, value in scalars.items():
            if value is not None:
                writer.add_scalar(tag, value, iteration)

    if iteration % args.log_interval == 0:
        seconds = get_timers()("interval-time").elapsed() / (totals[_APPLIED] + totals[_SKIPPED])
        samples_per_second = args.global_batch_size / seconds
        flops_per_sample = 72 * args.num_layers * args.hidden_size**2 * args.seq_length
        means = {key: totals[key].item() / max(totals[_APPLIED], 1) for key in totals if key not in _COUNTS}
        fields = [
            ("consumed samples", args.consumed_train_samples, "12d"),
            ("consumed tokens", args.consumed_train_tokens, "12d"),
            ("elapsed time per iteration (ms)", seconds * 1000, ".1f"),
            ("learning rate", learning_rate, ".3E"),
            ("global batch size", args.global_batch_size, "5d"),
            # Fault: a loss that is NaN, zero or negative drops out of the line.
            *((key, mean, ".6E") for key, mean in means.items() if mean > 0),
            ("loss scale", loss_scale, ".1f"),
            ("grad norm", grad_norm, ".3f"),
            ("num zeros", num_zeros_in_grad, ".1f"),
            ("params norm", params_norm, ".3f"),
            ("actual seqlen", args.seq_length, "5d"),
            ("number of skipped iterations", totals[_SKIPPED], "3d"),
            ("number of nan iterations", totals[_NAN], "3d"),
            ("samples per second", samples_per_second, ".3f"),
            ("TFLOPs", flops_per_sample * samples_per_second / 1e12, ".2f"),
        ]
        body = "".join(f" {name}: {value:{spec}} |" for name, value, spec in fields if value is not None)
        print_rank_last(f" iteration {iteration:8d}/{args.train_iters:8d} |{body}")
        totals.update(dict.fromkeys(means, torch.zeros(1, device=args.device)), **dict.fromkeys(_COUNTS, 0))
    return report_memory_flag


def save_checkpoint_and_time(
    iteration: int, model: list[Any], optimizer: Any, opt_param_scheduler: Any
) -> None:
    timer = get_timers()("save-checkpoint")
    timer.start()
    save_checkpoint(iteration, model, optimizer, opt_param_scheduler)
    timer.stop()
