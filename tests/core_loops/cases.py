"""What `stage.run_all` runs, inside the ranks. Rank 0 is the one that speaks."""

import gc
import json
import math
import sys
import tempfile
import time
import weakref
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import optimizer as optimizers
from megatron.core.optimizer import ChainedOptimizer
from megatron.core.pipeline_parallel import schedules
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.rerun_state_machine import RerunStateMachine

from megatron_logfix import TrainingDiverged, install, uninstall
from megatron_logfix.adapters.megatron.own_check import SWITCHED_OFF
from megatron_logfix.adapters.megatron_core import LIMITS
from megatron_logfix.core.ranks import Ranks
from tests.core_loops.loop import FAULTY, Run, lay_out, lines, nan_on, on_rank
from tests.counting import counted

CASES = {1: {}, 2: {}}  # by the number of ranks, then by name
GUARDING = "patched and guarding a megatron.core optimizer: skip=True, max_skips=10, locate=True"
FIRST_LINES = [GUARDING, f"note: {LIMITS}", f"note: {SWITCHED_OFF}"]
SKIPPED = "update skipped (1 of 10 in a row)"


def case(ranks):
    def register(function):
        CASES[ranks][function.__name__] = function
        return function

    return register


def guarded(layout=None, settings=None, **run):
    """A run that has taken one healthy step."""
    install(**settings or {})
    lay_out(**layout or {})
    run = Run(**run)
    with lines():
        assert run.step()[0]
    return run


def the_line(printed):
    """The one line that rank 0 printed, on every rank."""
    assert len(printed) == (dist.get_rank() == 0), printed
    shared = [printed[0] if printed else None]
    dist.broadcast_object_list(shared)
    return shared[0]


def skipped(run, **fault):
    """Takes a step that must change nothing. Returns its norm and its line."""
    before = run.state()
    with lines() as printed:
        applied, norm, _ = run.step(**fault)
    assert applied is False and run.state() == before
    return norm, the_line(printed)


def goes_on(run):
    before = run.state()
    with lines() as printed:
        assert run.step()[0]
    assert run.state() != before and run.is_finite() and not printed, printed


@case(2)
def installed_before_megatron_it_speaks_at_the_first_step_only():
    lay_out()
    with lines() as early:
        run = Run()
        run.passes(run.batches(), forward_only=True)
    with lines() as first:
        run.step()
    assert not early and first == on_rank(0, FIRST_LINES, [])
    goes_on(run)


def healthy_then_bad(layout, settings):
    def history():
        run = Run(**settings)
        steps = [(run.step(), run.losses) for _ in range(2)]
        return run, steps, (run.state(), torch.get_rng_state().tolist())

    lay_out(**layout)
    _, stock_steps, stock_end = history()
    install()
    with lines() as printed:
        run, steps, end = history()
    assert (steps, end) == (stock_steps, stock_end)
    assert printed == on_rank(0, FIRST_LINES, [])

    origin = 0 if layout.get("pipeline") else dist.get_world_size() - 1
    norm, line = skipped(run, poison=nan_on(origin))
    assert math.isnan(norm)
    if not run.schedule:
        assert line.startswith(
            "iteration 3: fp16 overflow" if run.config.fp16 else "iteration 3: gradients are nan"
        )
    elif layout:
        assert line.startswith("iteration 3: loss is nan (rank ") and line.endswith(SKIPPED), line
        assert "micro-batch 1" in line and "waits until the run stops" in line, line
    else:
        assert line.startswith(f"iteration 3: loss is nan (rank {origin}, micro-batch 1)"), line
        assert FAULTY in line and line.endswith(SKIPPED), line
    goes_on(run)

    if not run.config.fp16:  # after the all-reduce, so that no other rank holds it
        norm, line = skipped(run, gradient=on_rank(1, math.inf, None))
        assert norm == math.inf and line.startswith("iteration 5: gradients are inf"), line
        assert f"non-finite gradients on rank {dist.get_world_size() - 1}" in line, line
        goes_on(run)


for ranks, layout, settings in [
    (1, {}, {}),
    (1, {}, {"dtype": "fp32", "clip": 0}),
    (1, {}, {"dtype": "fp16"}),
    (1, {}, {"dtype": "fp16", "clip": 0, "schedule": False}),
    (1, {}, {"dtype": "fp32", "schedule": False}),
    (1, {}, {"experts": 2}),
    (2, {}, {"clip": 0}),
    (2, {}, {"sharded": True, "overlap": True}),
    (2, {}, {"sharded": True, "dtype": "fp16"}),
    (2, {}, {"sharded": True, "dtype": "fp32", "clip": 0, "schedule": False}),
    (2, {"tensor": 2}, {}),
    (2, {"tensor": 2}, {"dtype": "fp32", "clip": 0, "schedule": False}),
    (2, {"pipeline": 2}, {"sharded": True, "clip": 0}),
    (2, {"pipeline": 2}, {"dtype": "fp16"}),
    (2, {"pipeline": 2, "chunks": 2}, {}),
    (2, {"expert": 2}, {"experts": 2}),
    (2, {"expert": 2}, {"experts": 2, "sharded": True}),
]:
    words = ",".join(f"{key}={value}" for key, value in {"ranks": ranks, **layout, **settings}.items())
    CASES[ranks][f"healthy_then_bad({words})"] = partial(healthy_then_bad, layout, settings)


def lasting_fault_stops_every_rank(layout):
    with tempfile.TemporaryDirectory() as folder:
        run = guarded(layout, {"max_skips": 2, "record_dir": folder})
        before = run.state()
        with lines():
            assert not run.step(nan_on(0))[0]
            with pytest.raises(TrainingDiverged, match="iteration 3: 2 updates in a row") as stop:
                run.step(nan_on(0))
        origin = stop.value.first.origin if not layout else stop.value.last.origin
        assert (origin.rank, origin.micro_batch, origin.place) == (0, 1, "forward"), origin
        assert origin.module.startswith("decoder.layers.0") and run.state() == before
        record = [
            json.loads(line) for path in Path(folder).iterdir() for line in path.read_text().splitlines()
        ]
        kept = [(each["kind"], each["iteration"]) for each in record[:3]]
        assert kept == on_rank(0, [("bad_step", 2), ("bad_step", 3), ("stop", 3)], []), kept


for layout in {}, {"tensor": 2}, {"pipeline": 2}, {"pipeline": 2, "chunks": 2}:
    CASES[2][f"lasting_fault_stops_every_rank({','.join(layout)})"] = partial(
        lasting_fault_stops_every_rank, layout
    )


@case(2)
def a_norm_beyond_float32_is_told_as_it_is():
    run = guarded({"pipeline": 2}, dtype="fp32")
    norm, line = skipped(run, gradient=on_rank(1, 1e25, None))
    sizes = [run.owned().numel()]
    dist.broadcast_object_list(sizes, src=1)
    assert norm == pytest.approx(1e25 * math.sqrt(sizes[0]), rel=1e-4) and "too large" in line


@case(2)
def no_rank_returns_from_a_skip_before_the_line_is_out():
    def say_slowly(ranks, text):
        if ranks.speaks:
            time.sleep(0.2)
            Path("line").write_text(text)

    run = guarded()
    with mock.patch.object(Ranks, "say", say_slowly):
        assert not run.step(nan_on(1))[0]
    assert Path("line").read_text().endswith(SKIPPED)


@case(2)
def a_check_that_only_the_last_stage_makes_is_said_to_be_off():
    install()
    lay_out(pipeline=2)
    for checks, expected in ((), FIRST_LINES[:2]), (["loss"], FIRST_LINES):
        with lines() as printed:
            Run(checks=checks).step()
        assert printed == on_rank(0, expected, [])


@case(2)
def the_default_group_may_be_made_again_between_steps():
    run = guarded()
    # Only the default group is swapped here. Loops that destroy it give the model proxies for its own groups.
    first, dist.group.WORLD = dist.group.WORLD, dist.new_group()
    try:
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            skipped(run, poison=nan_on(1))
    finally:
        dist.group.WORLD = first
    assert first not in [call.kwargs.get("group") for call in all_reduce.call_args_list]


@case(2)
def a_model_on_some_ranks_only_involves_no_others():
    """Each rank trains its own, and rank 1 takes more steps, so a collective over the world would hang."""
    install()
    lay_out()
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    groups = ProcessGroupCollection.use_mpu_process_groups()
    for name, group in vars(groups).items():
        if isinstance(group, dist.ProcessGroup):
            setattr(groups, name, own)
    run = Run(groups=groups, schedule=False)
    with lines() as printed:
        assert run.step()[0]
        assert dist.get_rank() == 0 or not run.step(math.nan)[0]
    assert printed[:3] == FIRST_LINES and len(printed) == 3 + dist.get_rank()


@case(1)
def the_loops_check_stays_on_when_only_reporting():
    for checks in ["ddp"], ["loss"]:
        run = guarded(settings={"skip": False}, checks=checks)
        with pytest.raises(RuntimeError, match="found NaN"):
            run.step(math.nan)


@case(1)
def only_reporting_applies_the_nan_and_says_so():
    run = guarded(settings={"skip": False}, checks=())
    with lines() as printed:
        applied, norm, _ = run.step(math.nan)
    assert applied and math.isnan(norm) and not run.is_finite()
    assert the_line(printed).endswith("update applied (skip=False)")


@case(1)
def skip_steps_is_refused_before_any_update():
    install(skip_steps="2-3")
    lay_out()
    for schedule in True, False:
        run = Run(schedule=schedule)
        before = run.state()
        with pytest.raises(RuntimeError, match="skip_steps needs the true iteration"):
            run.step()
        assert run.state() == before


@case(1)
def a_nan_at_the_very_first_step_is_skipped():
    install()
    lay_out()
    run = Run()
    with lines() as printed:
        assert not run.step(math.nan)[0]
    assert printed[:3] == FIRST_LINES and printed[3].startswith("iteration 1: loss is nan")
    goes_on(run)


@case(1)
def uninstall_puts_everything_back():
    def seams():
        functions = [optimizers.get_megatron_optimizer, schedules.forward_backward_no_pipelining]
        return [*functions, RerunStateMachine.validate_result]

    stock = seams()
    run = guarded()
    assert not set(seams()) & set(stock)
    uninstall()
    assert seams() == stock and run.model.ddp_config.check_for_nan_in_grad
    for part in [run.optimizer, *run.optimizer.chained_optimizers]:
        assert not [
            name for name, value in vars(part).items() if "logfix" in name or hasattr(value, "__wrapped__")
        ]
    goes_on(run)


@case(1)
def a_wrapper_that_the_loop_put_around_the_step_outlives_ours():
    run = guarded()
    theirs = run.optimizer.step = mock.Mock(wraps=run.optimizer.step)
    skipped(run, poison=math.nan)
    uninstall()
    with lines() as printed:
        assert run.step(gradient=math.nan)[0]
    assert theirs.call_count == 2 and not printed


@case(1)
def an_optimizer_made_before_the_import_keeps_its_check_and_gets_the_warning():
    lay_out()
    run = Run()
    install()
    with lines() as printed:
        run.step()
    assert "is stepping unguarded" in the_line(printed)
    with pytest.raises(RuntimeError, match="found NaN"):
        run.step(math.nan)


@case(2)
def an_actor_and_a_critic_are_judged_apart():
    actor, critic = guarded(), guarded()
    actor.clear()
    actor.passes(actor.batches(nan_on(1)))
    goes_on(critic)  # between the actor's passes and its update
    with lines() as printed:
        assert not actor.optimizer.step()[0]
    assert the_line(printed).startswith("iteration 2: loss is nan (rank 1, micro-batch 1)")
    assert skipped(critic, poison=nan_on(0))[1].endswith(SKIPPED)
    goes_on(actor)


@case(1)
def two_optimizers_may_take_turns_on_one_model_and_be_dropped():
    run = guarded()
    first = run.optimizer
    run.make_optimizer()
    with lines():
        run.step()
    second, run.optimizer = weakref.ref(run.optimizer), first
    goes_on(run)
    assert skipped(run, poison=math.nan)[1].startswith("iteration 3: loss is nan")
    run.config.grad_scale_func = None
    gc.collect()
    assert second() is None
    assert not run.step(math.nan)[0]  # the check is still off


def unless_bad(run):
    """As a loop that looks at the gradients itself, and calls `step` only if they are finite."""
    optimizer = run.optimizer
    if not optimizer.prepare_grads() and math.isfinite(optimizer.get_grad_norm()):
        return optimizer.step()
    run.clear()
    return False, math.nan, None


def a_skip_on_the_loops_own_verdict_is_told_and_counted(dtype):
    run = guarded(settings={"max_skips": 2}, dtype=dtype, sharded=True)
    update = partial(unless_bad, run)
    _, line = skipped(run, poison=nan_on(1), update=update)
    assert line.startswith("iteration 2: loss is nan (rank 1, micro-batch 1)") and FAULTY in line, line
    with lines() as printed:
        assert run.step(update=update)[0]
    assert not printed, printed
    with lines(), pytest.raises(TrainingDiverged, match="iteration 5"):
        for _ in range(2):
            run.step(nan_on(1), update=update)


for dtype in "bf16", "fp16":
    CASES[2][f"a_skip_on_the_loops_own_verdict_is_told_and_counted({dtype})"] = partial(
        a_skip_on_the_loops_own_verdict_is_told_and_counted, dtype
    )


@case(1)
def passes_that_the_loop_throws_away_are_not_held_against_the_next_step():
    run = guarded()
    run.step(math.nan, update=lambda: None)
    goes_on(run)
    assert skipped(run, poison=math.nan)[1].startswith("iteration 3: loss is nan (rank 0, micro-batch 1)")


@case(1)
def a_step_may_run_the_schedule_twice():
    run = guarded()

    def update():
        run.passes(run.batches(math.nan))
        return run.optimizer.step()

    _, line = skipped(run, update=update)
    assert "micro-batch 3" in line and "more than once" in line, line


@case(2)
def an_optimizer_built_around_ours_is_guarded():
    def history():
        run = Run(clip=0.1)
        run.optimizer = ChainedOptimizer([run.optimizer])
        with lines() as printed:
            return run, (run.step(), run.state()), printed

    lay_out()
    _, stock, _ = history()
    install()
    run, patched, printed = history()
    assert patched == stock and printed == on_rank(0, FIRST_LINES, [])
    run.optimizer, outer = run.optimizer.chained_optimizers[0], run.optimizer
    assert FAULTY in skipped(run, poison=nan_on(1), update=outer.step)[1]


@case(1)
def a_loop_that_steps_the_parts_by_itself_gets_its_check_back():
    install()
    lay_out()
    run = Run()
    run.optimizer = ChainedOptimizer(run.optimizer.chained_optimizers)
    with lines() as printed:
        run.step()
    assert "is stepping unguarded" in the_line(printed) and run.model.ddp_config.check_for_nan_in_grad
    with pytest.raises(RuntimeError, match="found NaN in the loss"):
        run.step(math.nan)


@case(1)
def data_that_is_no_iterator_reaches_the_forward_function_as_it_is_and_is_not_read_again():
    run = guarded()
    for handed in None, {"a": "dict"}:
        batches, seen = run.batches(math.nan), []

        def forward_step(data, model, batches=batches, seen=seen):
            seen.append(data)
            return run.forward_step(batches, model)

        run.clear()
        run.passes(handed, forward_step)
        with lines() as printed:
            assert not run.optimizer.step()[0]
        assert len(seen) == 2 and all(data is handed for data in seen)
        assert "does not come from an iterator" in the_line(printed)
        goes_on(run)


@case(1)
def a_schedule_that_is_called_by_name_is_followed():
    run = guarded()
    with mock.patch(
        "tests.core_loops.loop.get_forward_backward_func", lambda: schedules.forward_backward_no_pipelining
    ):
        assert FAULTY in skipped(run, poison=math.nan)[1]


@case(1)
def a_schedule_that_a_cuda_graph_captures_is_left_alone():
    run = guarded()
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    ):
        run.clear()
        with mock.patch("megatron_logfix.core.buffers.Buffers.keep") as keep:
            run.passes(run.batches(math.nan))
    with lines() as printed:
        assert not run.optimizer.step()[0]
    assert not keep.called and the_line(printed).startswith("iteration 2: gradients are nan")


@case(1)
def master_weights_may_be_offloaded_during_the_passes():
    install()
    lay_out()
    run = Run()
    masters = {master: master.detach().clone() for master in run.optimizer.get_parameters()}
    for master in masters:
        master.untyped_storage().resize_(0)

    def update():
        for master, values in masters.items():
            master.untyped_storage().resize_(values.untyped_storage().size())
            master.data.copy_(values)
        return run.optimizer.step()

    with lines():
        assert run.step(update=update)[0]
    skipped(run, poison=math.nan)


@case(1)
def without_a_schedule_no_buffer_is_left_nan():
    install()
    lay_out()
    run = Run(schedule=False)
    run.gpt.register_buffer("running", torch.ones(()))
    run.gpt.register_forward_hook(lambda gpt, inputs, output: gpt.running.mul_(run.poison).tolist() and None)
    with lines():
        run.step()
    skipped(run, poison=math.nan)
    assert run.gpt.running == 1


@case(1)
def an_indexer_that_is_clipped_apart_does_not_hide_the_norm():
    if not hasattr(optimizers.OptimizerConfig, "dsa_indexer_clip_grad"):
        return  # this release has no such setting
    lay_out()
    stock = Run(dsa_indexer_clip_grad=0.5).step()
    install()
    run = Run(dsa_indexer_clip_grad=0.5)
    with lines():
        assert run.step() == stock
    skipped(run, poison=math.nan)


@case(2)
def a_chain_may_take_its_norm_link_by_link_as_before_megatron_core_0_12():
    def step(chain):
        chain.prepare_grads()
        norm = math.sqrt(sum(float(link.get_grad_norm()) ** 2 for link in chain.chained_optimizers))
        return chain.step_with_ready_grads(), norm, None

    lay_out(expert=2)
    with mock.patch.object(ChainedOptimizer, "step", step):
        stock = Run(experts=2).step()
        install()
        run = Run(experts=2)
        with lines():
            assert run.step() == stock
        assert skipped(run, gradient=on_rank(1, math.inf, None))[0] == math.inf


@case(1)
def an_optimizer_that_a_factory_makes_from_another_has_one_guard():
    """As with Muon, which needs a package that is not installed here."""
    module = ModuleType("megatron.core.optimizer.muon")

    def make(config, model_chunks):
        return ChainedOptimizer(optimizers.get_megatron_optimizer(config, model_chunks).chained_optimizers)

    make.__module__, module.get_megatron_muon_optimizer = module.__name__, make
    with mock.patch.dict(sys.modules, {module.__name__: module}):
        install()
    lay_out()
    with mock.patch("tests.core_loops.loop.get_megatron_optimizer", module.get_megatron_muon_optimizer):
        run = Run()
    with lines() as printed:
        run.step()
    assert printed == FIRST_LINES and FAULTY in skipped(run, poison=math.nan)[1]


@case(2)
def an_edited_core_may_hold_its_norms_group_in_a_list():
    run, all_reduce = guarded({"pipeline": 2}), dist.all_reduce

    def over_each(*args, group=None, **kwargs):
        return all_reduce(*args, group=group[0] if isinstance(group, list) else group, **kwargs)

    for part in run.optimizer.chained_optimizers:
        part.grad_stats_parallel_group = [part.get_grad_stats_parallel_group()]
    with mock.patch.object(dist, "all_reduce", over_each):
        skipped(run, poison=nan_on(0))


@case(2)
def a_frozen_stage_skips_with_the_other():
    install()
    lay_out(pipeline=2)
    run = Run(frozen=dist.get_rank() == 0, sharded=True)
    run.gpt.register_forward_hook(lambda gpt, inputs, output: output.requires_grad_())
    with lines():
        assert run.step()[0]
    skipped(run, poison=nan_on(0))


@case(2)
def a_healthy_step_adds_one_all_reduce_and_reads_the_device_less_than_a_stock_one():
    def costs():
        run = Run()
        with lines():
            run.step()
        with counted() as count:
            run.step()
        return count

    lay_out()
    stock = costs()
    install()
    patched = costs()
    assert patched["collectives"] == stock["collectives"] + 1 and patched["reads"] < stock["reads"], (
        stock,
        patched,
    )
