"""`convert`, `average` and `diff` take every value of a model, or say which they cannot."""

import argparse
import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.ranks import on_ranks


def saved(folder, value, name="in.pt"):
    torch.save(value, folder / name)
    return folder / name


def refusal(*words):
    outcome = torchkeep(*words)
    assert outcome.status == 2, outcome
    return outcome.err


@pytest.mark.parametrize(
    "value", [[torch.ones(2)], (torch.ones(2), None), torch.eye(2).to_sparse(), torch.qint8, "text"], ids=str
)
def test_what_safetensors_cannot_hold_is_named_and_pt_keeps_it(tmp_path, value):
    source = saved(tmp_path, {"model": {"fc.weight": torch.ones(2), "fc.odd": value}, "epoch": 3})
    assert "fc.odd" in refusal("convert", source, tmp_path / "out.safetensors")
    assert repr(torch.load(tk.convert(source, tmp_path / "out.pt"))["fc.odd"]) == repr(value)
    assert list(load_file(tk.convert(source, tmp_path / "out.safetensors", skip="fc.odd"))) == ["fc.weight"]


def test_an_object_that_holds_tensors_is_named(tmp_path):
    source = saved(tmp_path, {"fc.bias": torch.ones(2), "fc.weight": nn.utils.rnn.pack_sequence([torch.ones(2)])})
    for words in [
        ("convert", source, tmp_path / "out.pt"),
        ("convert", source, tmp_path / "out.safetensors"),
        ("average", source, source, "-o", tmp_path / "out.pt"),
    ]:
        assert "fc.weight" in refusal(*words)


def test_what_only_lies_beside_the_weights_is_left_out_with_a_warning(tmp_path):
    source = saved(tmp_path, {"fc.weight": torch.ones(2), "epoch": 3, "args": argparse.Namespace(lr=1)})
    with pytest.warns(tk.TorchkeepWarning, match="args, epoch"):
        tk.convert(source, tmp_path / "a.safetensors")
    assert list(load_file(tk.convert(source, tmp_path / "b.safetensors", skip=["epoch", "args"]))) == ["fc.weight"]


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("b.weight", torch.empty(0), "placeholders"),
        ("b.weight", torch.empty(2, 2, device="meta"), "no values"),
        ("b._flat_param", torch.ones(7), "shard"),
    ],
)
@pytest.mark.parametrize("out", ["out.safetensors", "out.pt"])
def test_a_stand_in_is_never_written_as_a_weight(tmp_path, name, value, said, out):
    source = saved(tmp_path, {"module": {"a.weight": torch.ones(2), "a.bias": torch.ones(2), name: value}})
    for words in [("convert", source, tmp_path / out), ("average", source, source, "-o", tmp_path / out)]:
        error = refusal(*words)
        assert said in error
        assert name in error
    assert not (tmp_path / out).exists()


def test_two_files_of_placeholders_are_not_called_equal(tmp_path):
    source = saved(tmp_path, {"module": {"a.weight": torch.empty(0), "a.bias": torch.empty(0)}})
    assert "placeholders" in refusal("diff", source, source)


def test_an_empty_buffer_is_no_placeholder(tmp_path):
    source = saved(tmp_path, {"a.weight": torch.ones(2), "a.observer.min_val": torch.empty(0)})
    assert len(load_file(tk.convert(source, tmp_path / "out.safetensors"))) == 2


@pytest.mark.parametrize("name", ["complex64", "float8_e8m0fnu", "float8_e4m3fnuz", "float4_e2m1fn_x2"])
def test_newer_dtypes_are_written_as_themselves(tmp_path, name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    tensor = torch.arange(32, dtype=torch.uint8).view(2, 16).view(getattr(torch, name))
    tk.save(tmp_path / "in", {"model": {"w": tensor}})
    written = load_file(tk.convert(tmp_path / "in", tmp_path / "out.safetensors"))["w"]
    assert (written.dtype, written.shape) == (tensor.dtype, tensor.shape)
    assert torch.equal(written.view(torch.uint8), tensor.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_are_neither_averaged_nor_cast(tmp_path, dtype):
    paths = [tmp_path / f"{number}.safetensors" for number in range(3)]
    for path, code, other in zip(paths, (1, 1, 2), (1.0, 3.0, 5.0), strict=True):
        packed = {"q.weight": torch.full((2, 2), code).to(dtype), "q.weight_scale": torch.tensor([0.1234567])}
        save_file(packed | {"head.weight": torch.tensor([other])}, path)
    mean = load_file(tk.average(paths[:2], tmp_path / "mean.safetensors", dtype="bfloat16"))
    assert {name: tensor.dtype for name, tensor in mean.items()} == {
        "q.weight": dtype,
        "q.weight_scale": torch.float32,
        "head.weight": torch.bfloat16,
    }
    assert mean["head.weight"].item() == 2
    assert "q.weight" in refusal("average", *paths, "-o", tmp_path / "no.pt")


def test_integers_that_differ_are_named(tmp_path):
    paths = [saved(tmp_path, {"a.w": torch.ones(1), "a.order": torch.tensor([n, 5])}, f"{n}.pt") for n in range(2)]
    with pytest.warns(tk.TorchkeepWarning, match=r"a\.order"):
        tk.average(paths, tmp_path / "mean.pt")


def test_a_tied_run_lines_up_with_a_file_that_has_one_name(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    tk.save(tmp_path / "run", {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    export = tk.convert(tmp_path / "run", tmp_path / "out.safetensors", skip="1")
    outcome = torchkeep("diff", tmp_path / "run", export)
    assert (outcome.status, "not compared: optimizer" in outcome.out) == (0, True)
    mean = torch.load(tk.average([tmp_path / "run", export], tmp_path / "mean.pt"))
    torch.testing.assert_close(mean, dict(model.state_dict()))

    save_file({"0.weight": model[0].weight.detach() + 1, "new": torch.ones(1)}, export)
    found = torchkeep("diff", tmp_path / "run", export, "--json").json["differences"]
    assert {one["name"]: one["kind"] for one in found} == {"0.weight": "values", "1.weight": "values", "new": "added"}


def save_shards_and_stages(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    saved(folder, {"model": model.state_dict(), "ema": nn.Linear(4, 4).state_dict()}, f"{rank}.pt")
    with tk.Checkpointer(folder / "run", {"model": tk.per_rank(nn.Linear(2, 2))}) as ckpt:
        ckpt.save(1)


@pytest.mark.slow
def test_one_ranks_part_is_not_taken_for_the_model(tmp_path):
    on_ranks(2, save_shards_and_stages, tmp_path)
    assert "shard of weight, bias" in refusal("convert", tmp_path / "0.pt", tmp_path / "out.safetensors")
    with pytest.warns(tk.TorchkeepWarning, match="different values for weight, bias"):
        tk.convert(tmp_path / "run", tmp_path / "out.safetensors")


@pytest.mark.slow
def test_torchaos_weights_are_named_or_kept_whole(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model, inputs = nn.Sequential(nn.Linear(32, 32)), torch.ones(1, 32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    source = tmp_path / "in"
    tk.save(source, model)
    assert "0.weight" in refusal("convert", source, tmp_path / "out.safetensors")
    assert "0.weight" in refusal("average", source, source, "-o", tmp_path / "out.pt")
    other = nn.Sequential(nn.Linear(32, 32))
    other.load_state_dict(torch.load(tk.convert(source, tmp_path / "out.pt"), weights_only=False), assign=True)
    assert torch.equal(other(inputs), model(inputs))


@pytest.mark.parametrize("ending", ["_extra_state", "_extra_state/shard_0_2", "mask"])
def test_a_refusal_gives_the_options_that_leave_out_just_what_is_refused(tmp_path, ending):
    weights = {f"{layer}.weight": torch.ones(2) for layer in range(12)}
    source = saved(tmp_path, weights | {f"{layer}.{ending}": [torch.ones(1)] for layer in range(12)})
    for verb, *words in [("convert", source), ("average", source, source, "-o")]:
        out = tmp_path / f"{verb}.safetensors"
        options = shlex.split(refusal(verb, *words, out).strip().removesuffix(".").rpartition("add ")[2])
        assert torchkeep(verb, *words, out, *options).status == 0
        assert load_file(out).keys() == weights.keys()


def test_a_value_that_the_dtype_cannot_hold_is_named(tmp_path):
    source = saved(tmp_path, {"mask": torch.tensor([-torch.inf, 1.0]), "scale": torch.tensor([torch.nan, -1e6])})
    tk.convert(source, tmp_path / "wide.pt", dtype="bfloat16")
    with pytest.warns(tk.TorchkeepWarning, match="^scale has values beyond 65504"):
        tk.convert(source, tmp_path / "narrow.pt", dtype="float16")
    with pytest.warns(tk.TorchkeepWarning, match="^scale has values beyond 65504"):
        tk.average([source, source], tmp_path / "mean.pt", dtype="float16")


def test_a_module_whose_name_begins_as_an_optimizers_is_not_passed_over(tmp_path):
    source = saved(tmp_path, {name: nn.Linear(2, 2).state_dict() for name in ("encoder", "optimal_transport")})
    assert "optimal_transport" in refusal("convert", source, tmp_path / "out.pt")
