"""A run that trains with a DeepSpeed engine goes on after a kill as if there had been none."""

import os
import signal
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchkeep as tk
from tests.deepspeed_runs.engines import (
    Setup,
    adam_for,
    new_loader,
    new_net,
    seen_by_deepspeed,
    seen_in_checkpoint,
    state_of,
    take_batch,
    train,
    weights_in_use,
)
from tests.deepspeed_runs.starting import needs_deepspeed, with_deepspeed
from tests.sameness import assert_same, by_key
from torchkeep.state.live import expected_share

pytestmark = [needs_deepspeed, pytest.mark.slow]

STAGES = [0, 1, 2, 3]
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
KILLED = [
    *(Setup(stage, precision) for stage in STAGES for precision in ("fp32", "bf16")),
    *(Setup(stage, "fp16") for stage in STAGES),
]
VARIED = [
    Setup(0, accumulation=2),
    Setup(2, accumulation=2),
    Setup(0, "fp32", accumulation=2),
    Setup(1, accumulation=2, more={"data_types": {"grad_accum_dtype": "fp32"}}),
    Setup(1, zero={"parameter_alignment": True}),
    Setup(2, zero={"round_robin_gradients": True, **OFFLOAD}),
    Setup(2, "fp16", accumulation=2, zero=OFFLOAD),
    Setup(3, zero={"sub_group_size": 40}),
    Setup(3, accumulation=2, zero={**OFFLOAD, "offload_param": {"device": "cpu"}}),
    Setup(2, "fp32", more={"torch_autocast": {"enabled": True, "dtype": "float16"}}),
]


def job(run, setup, stop=None, kill=False, batches=9, build=None, every=4, **options):
    """Train to the end, and return all that could differ. A second start builds another model, to be overwritten."""
    engine, entry = (build or plain_build)(setup, seed=len(tk.checkpoints(run)) if run.exists() else 0)
    torch.manual_seed(dist.get_rank())
    loader, losses = tk.resumable(new_loader()), []
    state = {**state_of(engine), "model": entry, "data": loader, "losses": tk.per_rank(losses)}
    with tk.Checkpointer(run, state, every=every, **options) as ckpt:
        resumed = ckpt.resume()
        step = resumed.step
        while step < batches:
            for (tokens,) in loader:
                losses.append(take_batch(engine, tokens))
                step += 1
                ckpt.maybe_save(step)
                if step == stop and kill:
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
                if step in (stop, batches):
                    break
            if step == stop:
                return None
    counters = engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps
    result = {"counters": counters, "losses": losses, "rates": engine.get_lr(), "weights": weights_in_use(engine)}
    return resumed.step, {**result, "scale": getattr(engine.optimizer, "cur_scale", None)}


def plain_build(setup, seed):
    engine = setup.engine(new_net(seed))
    return engine, engine


def stopped_and_unbroken(folder, setup, **options):
    _, unbroken = job(folder / "unbroken", setup, **options)
    job(folder / "stopped", setup, stop=5, **options)
    step, resumed = job(folder / "stopped", setup, **options)
    assert step == 4
    assert_same(resumed, unbroken)


def both(folder, setup):
    return job(folder / "killed", setup), job(folder / "unbroken", setup)


@pytest.mark.parametrize("setup", KILLED, ids=str)
def test_a_killed_run_ends_bit_identical(tmp_path, setup):
    deaths = with_deepspeed(2, job, tmp_path / "killed", setup, 5, True, every=2, may_die=(0, 1))
    assert [death.exitcode for death in deaths] == [-signal.SIGKILL] * 2
    for (step, resumed), (_, unbroken) in with_deepspeed(2, both, tmp_path, setup):
        assert step in (2, 4)  # the later one may have been on its way to the disk
        assert_same(resumed, unbroken)
        if setup.precision == "fp16" and setup.stage > 0:  # at stage 0 the scale only rises
            assert 0 < resumed["counters"][2] < 7, "the scale is to have overflowed at some steps"


@pytest.mark.parametrize("setup", VARIED, ids=str)
def test_a_resume_is_exact_with_deepspeeds_options(tmp_path, setup):
    with_deepspeed(2, stopped_and_unbroken, tmp_path, setup)


@pytest.mark.parametrize("count", [1, 3])
def test_a_resume_is_exact_on_other_numbers_of_ranks(tmp_path, count):
    with_deepspeed(count, on_stages_2_and_3, tmp_path)


def on_stages_2_and_3(folder, **options):
    for stage in (2, 3):
        stopped_and_unbroken(folder / str(stage), Setup(stage), **options)


def build_with_adapter(setup, seed):
    model = new_net(0).requires_grad_(False)
    torch.manual_seed(seed)
    model.mix[1] = Adapted(model.mix[1])
    engine = setup.engine(model)
    return engine, tk.subset(engine)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.lora_a, self.lora_b = base, nn.Linear(13, 2, bias=False), nn.Linear(2, 7)

    def forward(self, hidden):
        return self.base(hidden) + self.lora_b(self.lora_a(hidden))


def test_a_subset_holds_only_the_adapter_and_knows_its_base(tmp_path):
    with_deepspeed(2, with_subsets, tmp_path)
    stored = tk.read(tmp_path / "3/stopped")["model"]
    assert list(stored) == ["seen", "mix.1.lora_a.weight", "mix.1.lora_b.weight", "mix.1.lora_b.bias"]


def with_subsets(folder):
    on_stages_2_and_3(folder, build=build_with_adapter)
    engine, entry = build_with_adapter(Setup(3), 0)
    with tk.Checkpointer(folder / "2/stopped", {**state_of(engine), "model": entry}) as ckpt:
        assert ckpt.resume(without=["data", "losses"]).step == 8, "the base is the same, however it is sharded"
    engine, entry = build_with_adapter(Setup(3), 0)
    tk.load_weights(engine, new_net(1).state_dict(), only="frozen", strict=False)
    with (
        tk.Checkpointer(folder / "3/stopped", {**state_of(engine), "model": entry}) as ckpt,
        pytest.raises(tk.MismatchError, match="another base model"),
    ):
        ckpt.resume(without=["data", "losses"])


def build_under_zero_init(setup, seed):
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=setup.config()):
        model = new_net(seed)
    return setup.engine(model), model


def build_with_batch_norm(setup, seed):
    model = new_net(seed)
    model.convolution = nn.Sequential(model.convolution, nn.BatchNorm1d(5))
    return setup.engine(model), model


def build_with_momentum(setup, seed):
    model = new_net(seed)
    return setup.engine(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)), model


@pytest.mark.parametrize(
    ("build", "setup"),
    [
        (build_under_zero_init, Setup(3)),
        (build_with_batch_norm, Setup(2, "fp32")),
        (build_with_batch_norm, Setup(3, "fp32")),
        (build_with_momentum, Setup(1)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_model_may_be_given_without_its_engine(tmp_path, build, setup):
    with_deepspeed(2, stopped_and_unbroken, tmp_path, setup, build=build)


def build_wide(setup, seed):
    model = new_net(seed)
    model.mix = nn.Sequential(nn.Linear(13, 1100), nn.Linear(1100, 1100), nn.Linear(1100, 7))
    engine = setup.engine(model)
    return engine, engine


@pytest.mark.parametrize("setup", [Setup(2, "fp32"), Setup(3, "fp32")], ids=str)
def test_a_copy_that_overlaps_training_is_exact(tmp_path, setup):
    with_deepspeed(2, stopped_and_unbroken, tmp_path, setup, build=build_wide, overlap=True)


@pytest.mark.parametrize("setup", [Setup(0), Setup(1, zero={"parameter_alignment": True}), Setup(2), Setup(3)], ids=str)
def test_the_checkpoint_is_what_deepspeed_has_under_the_parameters_names(run, setup):
    expected, _ = with_deepspeed(2, saved_once, run, setup)
    assert_same(by_key(seen_in_checkpoint(run)), by_key(expected))
    weights = tk.read(run)["model"]
    assert list(weights) == list(new_net(0).state_dict())
    assert weights["head.weight"] is weights["embedding.weight"]
    assert_same(weights["frozen.weight"], new_net(0).frozen.weight.detach().bfloat16())
    sizes = [file.stat().st_size for file in sorted(tk.find(run).path.glob("optimizer.rank*.safetensors"))]
    assert len(sizes) == 2 and max(sizes) < 2 * min(sizes), "each rank writes its own part"


def saved_once(run, setup):
    engine = train(setup.engine(new_net(0)), 3)
    with tk.Checkpointer(run, state_of(engine)) as ckpt:
        ckpt.save(3)
    return seen_by_deepspeed(engine)


def test_a_running_job_goes_back_and_a_save_before_the_first_step_resumes(tmp_path):
    with_deepspeed(2, going_back, tmp_path)


def going_back(folder):
    for setup in (Setup(0, "fp32"), Setup(1), Setup(2, "fp16"), Setup(3)):
        engine, ends = setup.engine(new_net(0)), []
        state = {**state_of(engine), "optimizer": engine.client_optimizer}  # the script's own will do too
        with tk.Checkpointer(folder / str(setup), state) as ckpt:
            ckpt.save(0)
            train(engine, 5)
            ckpt.save(5)
            ends.append(seen_by_deepspeed(train(engine, 5)))
            ckpt.resume(5)
            ends.append(seen_by_deepspeed(train(engine, 5)))
            ckpt.resume(0)
            ends.append(seen_by_deepspeed(train(train(engine, 5), 5)))
        assert_same(ends[1], ends[0])
        assert_same(ends[2], ends[0])


def test_the_first_releases_form_of_stage_0_resumes_exactly(run):
    with_deepspeed(1, from_the_first_form, run)


def from_the_first_form(run):
    """That release took the wrapper of the optimizer for any object with a `state_dict`, and saved 16-bit weights."""
    first, second = train(Setup(0).engine(new_net(0)), 3), Setup(0).engine(new_net(1))
    wrapper = SimpleNamespace(state_dict=first.optimizer.state_dict, load_state_dict=first.optimizer.load_state_dict)
    tk.save(run / "old", {**state_of(first), "model": first.module, "optimizer": wrapper})
    with tk.Checkpointer(run / "new", state_of(second)) as ckpt:
        ckpt.resume(initial=run / "old")
    assert_same(seen_by_deepspeed(second), seen_by_deepspeed(first))


def test_a_save_that_is_due_waits_for_the_engines_step(run):
    with_deepspeed(2, job, run, Setup(2, accumulation=2), batches=10, every=3, keep=tk.Last(9))
    assert [checkpoint.step for checkpoint in tk.checkpoints(run)] == [4, 6, 10]


def test_a_save_in_the_middle_of_accumulation_says_so_and_so_does_its_resume(tmp_path):
    with_deepspeed(2, in_the_middle, tmp_path)


def in_the_middle(folder):
    for stage in STAGES:
        setup = Setup(stage, accumulation=2)
        engine = train(setup.engine(new_net(0)), 3)
        with (
            tk.Checkpointer(folder / str(stage), state_of(engine)) as ckpt,
            pytest.warns(tk.InexactWarning, match="in the middle of gradient accumulation"),
        ):
            ckpt.save(3)
        engine = setup.engine(new_net(1))
        with (
            tk.Checkpointer(folder / str(stage), state_of(engine)) as ckpt,
            pytest.warns(tk.InexactWarning, match="lacks the earlier batches' gradients"),
        ):
            ckpt.resume()
        assert train(engine, 1).global_steps == 2

    # With no wrapper, the gradients are the parameters' own, and are stored.
    setup = Setup(0, "fp32", accumulation=2)
    _, unbroken = job(folder / "unbroken", setup, every=3)
    job(folder / "stopped", setup, stop=4, every=3)
    assert_same(job(folder / "stopped", setup, every=3), (3, unbroken))


def test_what_a_resume_would_lack_is_named_at_the_save(tmp_path):
    with_deepspeed(2, with_losses, tmp_path)


def with_losses(folder):
    for stage in STAGES:
        engine = train(Setup(stage).engine(new_net(0)), 1)
        with (
            tk.Checkpointer(folder / f"alone{stage}", {"model": engine}) as ckpt,
            pytest.warns(tk.InexactWarning, match="model is trained by a DeepSpeed engine whose optimizer"),
        ):
            ckpt.save(1)

    engine = train(Setup(2).engine(new_net(0)), 1)
    with tk.Checkpointer(folder / "clamped", state_of(engine)) as ckpt:
        for parameter in engine.module.mix.parameters():
            parameter.data.clamp_(-0.01, 0.01)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ckpt.save(1)
    # Only a rank that has some of the master can tell.
    said = [None, None]
    dist.all_gather_object(said, [str(each.message) for each in caught if each.category is tk.InexactWarning])
    assert "model.mix.1.weight" in str(said) and "changed outside DeepSpeed's optimizer" in str(said)

    model = new_net(0)
    model.mix.count = 0
    engine = Setup(3).engine(model, adam_for(model))
    with tk.Checkpointer(folder / "attribute", state_of(engine)) as ckpt:
        model.mix.count += 1
        with pytest.warns(tk.InexactWarning, match=r"mix\.count"):
            ckpt.save(1)


def test_the_memory_that_is_prepared_for_the_first_save_is_what_a_rank_writes(run):
    with_deepspeed(2, compare_estimate, run)


def compare_estimate(run):
    model = nn.Linear(300, 300)
    engine = Setup(2).engine(model, torch.optim.AdamW(model.parameters()))
    estimate = expected_share(state_of(engine), ranks=2)
    engine.backward(engine(torch.ones(4, 300, dtype=torch.bfloat16)).mean())
    engine.step()
    with tk.Checkpointer(run, state_of(engine)) as ckpt:
        ckpt.save(1)
    assert estimate == pytest.approx(ckpt.timings[0].size / 2, rel=0.1)
