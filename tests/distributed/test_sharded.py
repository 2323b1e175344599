"""Sharded state resumes exactly, and loads into any other layout and any number of ranks."""

import copy
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

import torchkeep as tk
from tests.processes import in_new_process
from tests.ranks import on_ranks
from tests.runs import collected_warnings, flip_bit, save_once
from tests.sameness import assert_same, by_key

pytestmark = pytest.mark.slow


class Tiny(nn.Module):
    """Few of its sizes divide by 2, 3 or 4. `gate` has one row, so most ranks hold none of it. `head` is tied."""

    def __init__(self, words=7):
        super().__init__()
        self.embed = nn.Embedding(words, 6)
        self.up, self.down, self.gate = nn.Linear(6, 10), nn.Linear(10, 6), nn.Linear(6, 1)
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(6, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.norm(self.down(self.up(self.embed(tokens)).relu()))
        return self.head(hidden * self.gate(hidden).sigmoid())


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def common_seed():
    """The same on all ranks, and another in every run, so that nothing matches by luck."""
    seed = torch.randint(1 << 40, ())
    if ranks() > 1:
        dist.broadcast(seed, 0)
    return seed.item()


def alike(make, *args):
    seed = common_seed()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return make(*args)


def line():
    return init_device_mesh("cpu", (ranks(),))


def grid():
    return init_device_mesh("cpu", (ranks() // 2, 2), mesh_dim_names=("outer", "inner"))


def shard(model, mesh):
    fully_shard(model.up, mesh=mesh)
    fully_shard(model.down, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()})


def groups(model):
    matrices = [value for value in model.parameters() if value.ndim > 1]
    return [{"params": matrices}, {"params": [value for value in model.parameters() if value.ndim < 2], "lr": 0.03}]


def build(layout):
    model, state = alike(Tiny), {}
    # The ranks of one tensor-parallel group must see the same batch.
    if layout == "tp":
        split(model, line())
        state["batches"] = torch.Generator().manual_seed(common_seed())
    elif layout == "fsdp+tp":
        mesh = grid()
        shard(split(model, mesh["inner"]), mesh["outer"])
        state["batches"] = torch.Generator().manual_seed(common_seed() + mesh["outer"].get_local_rank())
    elif layout in ("fsdp", "hsdp"):
        shard(model, grid() if layout == "hsdp" else line())
    elif layout in ("ddp", "zero"):
        model = DistributedDataParallel(model)
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(groups(model), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(groups(model), lr=0.01)
    return {"model": model, "optimizer": optimizer, **state}


def train(state, steps=2):
    losses = []
    for _ in range(steps):
        tokens = torch.randint(7, (8,), generator=state.get("batches"))
        loss = nn.functional.cross_entropy(state["model"](tokens), (tokens + 1) % 7)
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        for group in state["optimizer"].param_groups:
            group["lr"] *= 0.9
        losses.append(loss.item())
    return losses


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(model):
    return by_key({name.removeprefix("module."): whole(value) for name, value in model.state_dict().items()})


def gathered(state):
    """The model and its optimizer as whole tensors by name, put together without torchkeep."""
    model, optimizer = state["model"], state["optimizer"]
    values = weights(model)
    zero = isinstance(optimizer, ZeroRedundancyOptimizer)
    held = optimizer.optim.state if zero else optimizer.state
    moments = {
        name.removeprefix("module."): {key: whole(value) for key, value in by_key(held[parameter]).items()}
        for name, parameter in model.named_parameters()
        if held.get(parameter)
    }
    if zero:
        parts = [None] * ranks()
        dist.all_gather_object(parts, moments)
        assert sum(map(len, parts)) == len(set().union(*parts)), "two ranks hold one parameter's moments"
        moments = {name: value for part in parts for name, value in part.items()}
    return {"weights": values, "moments": by_key(moments), "lr": [group["lr"] for group in optimizer.param_groups]}


def without_statistics(values):
    return {name: value for name, value in values.items() if "running_" not in name}


def resume(directory, state, **options):
    with collected_warnings() as messages, tk.Checkpointer(directory, state) as ckpt:
        assert ckpt.resume(**options).step == 1
    return messages


def _unbroken(directory, layouts):
    outcomes = {}
    for layout in layouts:
        state = build(layout)
        train(state)
        saved = gathered(state)
        with tk.Checkpointer(directory / layout, state) as ckpt:
            ckpt.save(1)
            losses = train(state)  # while the write goes on
        outcomes[layout] = {"saved": saved, "losses": losses, "end": gathered(state)}
    return outcomes


LAYOUTS = ["fsdp", "hsdp", "tp", "fsdp+tp", "zero", "ddp"]


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    """A directory with a run of each layout on four ranks, and what each rank held at the save and two steps later."""
    directory = tmp_path_factory.mktemp("four")
    return directory, on_ranks(4, _unbroken, directory, LAYOUTS)


def _resumed(directory):
    outcomes = {}
    for layout in LAYOUTS:
        state = build(layout)
        assert resume(directory / layout, state) == [], layout
        outcomes[layout] = {"saved": gathered(state), "losses": train(state), "end": gathered(state)}
    return outcomes


def test_every_layout_goes_on_as_if_it_had_never_stopped(four):
    directory, unbroken = four
    assert_same(on_ranks(4, _resumed, directory), unbroken)


def _load_each(directory, sources, targets, expected):
    for source in sources:
        for target in targets:
            where = f"{source} on 4 ranks as {target} on {ranks()}"
            state = build(target)
            state.pop("batches", None)
            messages = resume(directory / source, state, without=["batches"] if "tp" in source else [])
            assert len(messages) == (ranks() != 4), (where, messages)
            assert all("ranks" in message and "not exact" in message for message in messages), (where, messages)
            actual, wanted = gathered(state), dict(expected[source]["saved"])
            if ranks() > 1 and dist.get_rank() > 0:
                for values in (actual, wanted):
                    values["weights"] = without_statistics(values["weights"])
            assert_same(actual, wanted, where)
            model = getattr(state["model"], "module", state["model"])
            assert model.head.weight is model.embed.weight, where
            assert all(loss > 0 for loss in train(state, 1)), where


@pytest.mark.parametrize(
    ("count", "targets"), [(2, ["fsdp", "tp", "ddp"]), (3, ["fsdp", "zero"]), (4, ["hsdp", "fsdp+tp"]), (1, ["fsdp"])]
)
def test_any_layout_loads_into_another_on_any_number_of_ranks(four, count, targets):
    directory, unbroken = four
    on_ranks(count, _load_each, directory, LAYOUTS, targets, unbroken[0])


def test_any_layout_resumes_in_one_process(four):
    directory, unbroken = four
    in_new_process(_load_each, directory, LAYOUTS, ["plain"], unbroken[0])


def _hand_on(source, target, layout):
    state = build(layout)
    resume(source, state)
    received = gathered(state)
    train(state)
    save_once(target, state)
    return received, gathered(state)


def test_a_run_goes_from_sharded_to_ddp_to_one_process_and_back(four, tmp_path):
    directory, unbroken = four
    source, expected = directory / "fsdp", unbroken[0]["fsdp"]["saved"]
    for number, (count, layout) in enumerate([(2, "ddp"), (0, "plain"), (3, "fsdp"), (0, "plain"), (2, "zero")]):
        arguments = source, tmp_path / str(number), layout
        received, sent = on_ranks(count, _hand_on, *arguments)[0] if count else in_new_process(_hand_on, *arguments)
        assert_same(received, expected, f"{layout} at leg {number}")
        source, expected = arguments[1], sent


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_process_reads_whole_tensors_and_loads_the_weights(four, layout):
    directory, unbroken = four
    expected = unbroken[0][layout]["saved"]["weights"]
    assert_same(by_key(tk.read(directory / layout)["model"]), expected)
    model = Tiny()
    report = tk.load_weights(model, directory / layout)
    assert_same(weights(model), expected)
    assert (set(report.loaded), set(report.missing), set(report.unexpected)) == (set(expected), set(), set())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_weight_is_stored_once_in_files_that_safetensors_opens(four, layout):
    directory, _ = four
    files = tk.find(directory / layout).path.glob("model*.safetensors")
    tensors = [item for path in files for item in load_file(path).items()]
    stored = sum(value.numel() for name, value in tensors if "weight" in name or "bias" in name)
    assert stored == sum(value.numel() for value in Tiny().parameters())


def stage(names):
    """Rank 0 has the first half of a network and rank 1 the second; a lone process has both."""
    layers = OrderedDict(a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 4), d=nn.Linear(4, 3))
    model = nn.Sequential(layers)
    if ranks() > 1:
        model = model[2:] if dist.get_rank() else model[:2]
    if names == "from zero":  # the stages then share names, for other values and other shapes
        model = nn.Sequential(*model)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)}


def train_stages(state):
    passed = torch.empty(8, 4)
    for _ in range(2):
        if dist.get_rank() == 0:
            hidden = state["model"](torch.randn(8, 4))
            dist.send(hidden.detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        else:
            dist.recv(passed, 0)
            hidden = passed.clone().requires_grad_()
            (state["model"](hidden) - torch.randn(8, 3)).square().mean().backward()
            dist.send(hidden.grad, 0)
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def _stages(directory, names, fresh):
    state = stage(names)
    if fresh:
        train_stages(state)
        with collected_warnings() as said:
            save_once(directory, state)
        assert ["differ between the ranks" in message for message in said] == [True] * (names == "from zero")
    else:
        assert resume(directory, state) == []
    saved = gathered(state)
    train_stages(state)
    return saved, gathered(state)


@pytest.mark.parametrize("names", ["of the whole", "from zero"])
def test_pipeline_stages_resume_exactly(run, names):
    unbroken = on_ranks(2, _stages, run, names, True)
    assert_same(on_ranks(2, _stages, run, names, False), unbroken)


def _restage(source, target=None):
    state = stage("of the whole")
    assert len(resume(source, state)) == 1
    if target:
        save_once(target, state)
    return gathered(state)


def test_pipeline_stages_join_in_one_process_and_part_again(run, tmp_path):
    first, second = (saved for saved, _ in on_ranks(2, _stages, run, "of the whole", True))
    joined = in_new_process(_restage, run, tmp_path / "joined")
    for kind in ("weights", "moments"):
        assert_same(joined[kind], first[kind] | second[kind], kind)
    assert_same(on_ranks(2, _restage, tmp_path / "joined"), [first, second])


def evaluate(model):
    with torch.no_grad():
        scores = model.eval()(torch.arange(7))
    model.train()
    return scores


def _around_evaluation(directory, fresh):
    # After a forward with no backward, FSDP2's root holds gathered parameters that the optimizer does not know.
    state = dict(reversed(build("fsdp").items()))
    if fresh:
        train(state)
    evaluate(state["model"])
    if fresh:
        save_once(directory, state)
    else:
        assert resume(directory, state) == []
    return evaluate(state["model"]), train(state), gathered(state)


def test_an_evaluation_may_come_just_before_a_save_or_a_resume(run):
    unbroken = on_ranks(2, _around_evaluation, run, True)
    assert_same(on_ranks(2, _around_evaluation, run, False), unbroken)


def _averaging(directory, fresh):
    state = build("fsdp")
    model = state["model"]
    averaged = AveragedModel(alike(Tiny), avg_fn=get_ema_avg_fn(0.5))
    shard(averaged.module, line())
    shadow = {name: value.detach().clone() for name, value in model.named_parameters()}
    listed = {"values": [value.detach().clone() for value in model.parameters()]}
    state |= {"averaged": averaged, "shadow": shadow, "listed": listed, "bare": model.up.weight.detach().clone()}

    def advance():
        for _ in range(2):
            train(state, 1)
            averaged.update_parameters(model)
            for (name, value), other in zip(model.named_parameters(), listed["values"], strict=True):
                shadow[name].lerp_(value.detach(), 0.25)
                other.lerp_(value.detach(), 0.125)
            state["bare"].lerp_(model.up.weight.detach(), 0.75)
        averages = [*(shadow[name] for name in sorted(shadow)), *listed["values"], state["bare"]]
        assert all(isinstance(value, DTensor) for value in averages)
        return weights(averaged), [whole(value) for value in averages]

    if fresh:
        saved = advance()
        save_once(directory, state)
    else:
        saved = None
        assert resume(directory, state) == []
    return saved, advance()


def test_moving_averages_of_a_sharded_model_resume_and_load_as_a_model(run):
    unbroken, resumed = (on_ranks(2, _averaging, run, fresh) for fresh in (True, False))
    assert_same([end for _, end in resumed], [end for _, end in unbroken])
    expected, _ = unbroken[0][0]
    del expected["n_averaged"]
    model = Tiny()
    tk.load_weights(model, run, part="averaged")
    assert_same(weights(model), expected)


def adapted(base, sharded):
    model = Tiny()
    model.load_state_dict({name: value for name, value in base.items() if not name.startswith("up.")}, strict=False)
    model.requires_grad_(False).up.requires_grad_(True)
    return shard(model, line()) if sharded else model


def _save_subset(directory, base):
    model = adapted(base, sharded=True)
    state = {"model": model, "optimizer": torch.optim.Adam(model.up.parameters())}
    train(state)
    save_once(directory, state | {"model": tk.subset(model)})
    return gathered(state)


def _resume_subset(directory, base):
    # The last row lies in the last rank's shard alone.
    other = copy.deepcopy(base)
    other["down.weight"][-1, -1] += 1
    for values in (other, base):
        model = adapted(values, sharded=ranks() > 1)
        state = {"model": model, "optimizer": torch.optim.Adam(model.up.parameters())}
        if values is other:
            with pytest.raises(tk.MismatchError, match="base"):
                resume(directory, state | {"model": tk.subset(model)})
        else:
            resume(directory, state | {"model": tk.subset(model)})
    return gathered(state)


@pytest.mark.parametrize("count", [2, 3, 0])
def test_a_subset_of_a_sharded_model_resumes_onto_its_own_base_alone(run, count):
    base = weights(Tiny())
    saved = on_ranks(2, _save_subset, run, base)[0]
    assert {name for name in tk.read(run)["model"] if name.endswith(("weight", "bias"))} == {"up.weight", "up.bias"}
    resumed = on_ranks(count, _resume_subset, run, base)[0] if count else in_new_process(_resume_subset, run, base)
    assert_same(resumed, saved)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def wide():
    model = fully_shard(nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3))), mesh=line())
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}


def _save_wide(directory):
    state = wide()
    state["model"](torch.randn(2, 1024)).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    save_once(directory, state)


def _count_reads(directory):
    resume(directory, wide())  # importing reads too
    state, start = wide(), bytes_read()
    resume(directory, state)
    middle = bytes_read()
    tk.load_weights(state["model"], directory)
    return middle - start, bytes_read() - middle


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs the kernel's count of bytes read")
def test_each_rank_writes_and_reads_about_its_own_share(run):
    size = 3 * 1024 * 1024 * 4
    on_ranks(4, _save_wide, run)
    for rank in range(4):
        written = sum(path.stat().st_size for path in tk.find(run).path.glob(f"*.rank{rank}.safetensors"))
        assert written == pytest.approx(2 * size / 4, rel=0.02)
    # A block is verified whole, and a resume verifies before it changes anything, so a share may be read twice.
    for count in (4, 2):
        for resumed, loaded in on_ranks(count, _count_reads, run):
            assert 1 <= resumed / (2 * size / count) < 2.1
            assert 1 <= loaded / (size / count) < 2.1


def _fill(sources, expected):
    for layout in ("fsdp", "hsdp", "tp", "fsdp+tp"):
        for source in sources:
            model = build(layout)["model"]
            parameters = list(model.parameters())
            report = tk.load_weights(model, source)
            assert_same(weights(model), expected, f"{layout} from {str(source)[-30:]}")
            assert set(report.loaded) == set(expected)
            assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))


def test_load_weights_fills_a_sharded_model_from_an_ordinary_file_or_mapping(tmp_path):
    # Values that bfloat16 holds exactly, so that a file of that type must give the same.
    expected = weights(Tiny().bfloat16().float())
    halved = {name: value.bfloat16() if value.is_floating_point() else value for name, value in expected.items()}
    torch.save({"state_dict": {f"module.{name}": value for name, value in expected.items()}}, tmp_path / "a.pth")
    save_file(halved, tmp_path / "b.safetensors")
    tk.save(tmp_path / "c", {"model": expected})
    on_ranks(4, _fill, [tmp_path / "a.pth", tmp_path / "b.safetensors", tmp_path / "c", expected], expected)


def _fill_empty(source):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1))
    tk.load_weights(fully_shard(model, mesh=line()).to_empty(device="cpu"), source)
    return weights(model)


def test_load_weights_fills_a_model_that_was_sharded_on_the_meta_device(tmp_path):
    expected = weights(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1)))
    torch.save(expected, tmp_path / "a.pth")
    assert_same(on_ranks(2, _fill_empty, tmp_path / "a.pth"), [expected] * 2)


def _copy_between_sharded_models():
    source, target = build("fsdp")["model"], build("fsdp")["model"]
    tk.load_weights(target, source.state_dict())
    assert_same(weights(target), weights(source))


def test_load_weights_takes_the_state_dict_of_another_sharded_model():
    on_ranks(2, _copy_between_sharded_models)


def _load_other_head(source):
    model = build("fsdp")["model"]
    before = weights(model)
    with pytest.raises(tk.MismatchError) as raised:
        tk.load_weights(model, source)
    assert_same(weights(model), before)
    report = tk.load_weights(model, source, strict=False)
    assert set(report.mismatched) == {"embed.weight", "head.weight"}
    assert_same(weights(model), source | {name: before[name] for name in report.mismatched})
    return str(raised.value)


def test_a_mismatch_gives_whole_shapes_and_leaves_the_sharded_model_alone():
    first, second = on_ranks(2, _load_other_head, weights(Tiny(words=4)))  # 4 rows is the shape of rank 0's shard
    assert first == second
    assert "(7, 6)" in first
    assert "(4, 6)" in first


def _load_damaged(directory):
    state = build("fsdp")
    before = gathered(state)
    with pytest.raises(tk.DamagedError) as loading:
        tk.load_weights(state["model"], tk.find(directory))
    with pytest.raises(tk.DamagedError) as resuming:
        resume(directory, state)
    assert_same(gathered(state), before)
    return str(loading.value), str(resuming.value)


def test_damage_in_one_shard_stops_all_ranks_before_any_changes(four, run):
    shutil.copytree(four[0] / "fsdp", run)
    path = tk.find(run).path / "model.rank3.safetensors"
    data = path.read_bytes()
    flip_bit(path, data.index(load_file(path)["up.weight"].numpy().tobytes()))
    first, second = on_ranks(2, _load_damaged, run)
    assert first == second
    assert path.name in first[0]


def _save_at(path):
    state = build("fsdp")
    train(state)
    tk.save(path, state)
    # Every rank may count on the checkpoint as soon as the call returns.
    assert_same(by_key(without_statistics(tk.read(path)["model"])), without_statistics(weights(state["model"])))
    tk.save(path.with_name("mapping"), {"model": state["model"].state_dict()})
    return gathered(state)


def _start_from(directory, path):
    state = build("plain")
    with collected_warnings(), tk.Checkpointer(directory, state) as ckpt:
        ckpt.resume(initial=path)
    return gathered(state)


def test_save_writes_sharded_state_as_one_checkpoint(run, tmp_path):
    saved = on_ranks(3, _save_at, tmp_path / "final")[0]
    assert_same(in_new_process(_start_from, run, tmp_path / "final"), saved)
    assert_same(by_key(tk.read(tmp_path / "mapping")["model"]), saved["weights"])


def _save_alone(directory):
    state = build("fsdp")
    if dist.get_rank() == 0:
        with pytest.raises(tk.UsageError, match="collective=False"):
            save_once(directory, state, collective=False)
    dist.barrier()


def test_one_rank_cannot_save_sharded_state_alone(run):
    on_ranks(2, _save_alone, run)
    assert tk.checkpoints(run) == []


def _use_fsdp1(directory):
    wrapped = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    for model in (wrapped, nn.Sequential(wrapped)):
        with pytest.raises(tk.UnsupportedError, match="fully_shard"):
            save_once(directory, {"model": model})
        with pytest.raises(tk.UnsupportedError, match="fully_shard"):
            tk.save(directory / "one", {"model": model})
        with pytest.raises(tk.UnsupportedError, match="fully_shard"):
            tk.load_weights(model, nn.Linear(4, 4).state_dict(prefix="" if model is wrapped else "0."))


def test_fsdp1_is_refused_with_the_way_on(run):
    on_ranks(2, _use_fsdp1, run)
    assert not list(run.rglob("manifest.json"))
