import json

import pytest
import torch
from safetensors.torch import save_file

import torchkeep as tk
from tests.foreign.damage import refusals
from torchkeep.foreign import formats
from torchkeep.storage.local import LocalStore

WEIGHTS = {"a.weight": torch.arange(6.0).view(2, 3), "b.weight": torch.ones(2)}
OTHER = {"a.weight": torch.zeros(1)}
same = torch.testing.assert_close


def put(folder, files):
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, str):
            path.write_text(value)
        else:
            (save_file if name.endswith(".safetensors") else torch.save)(value, path)
    return folder


def sharded(folder, stem="model", suffix="safetensors"):
    places = {key: f"{stem}-0000{n}-of-00002.{suffix}" for n, key in enumerate(WEIGHTS, 1)}
    put(folder, {name: {key: WEIGHTS[key]} for key, name in places.items()})
    index = f"{stem}.{suffix}.index.json"
    return put(folder, {index: json.dumps({"metadata": {}, "weight_map": places})}) / index


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("model.safetensors", ["pytorch_model.bin", "training_args.bin", "checkpoint-5/model.safetensors"]),
        ("pytorch_model.bin", ["tf_model.h5"]),
        ("diffusion_pytorch_model.safetensors", ["diffusion_pytorch_model.fp16.safetensors"]),
        ("diffusion_pytorch_model.fp16.bin", []),
        ("adapter_model.bin", []),
        ("anything.pth", []),
        ("no_suffix", []),
    ],
)
def test_the_weights_of_a_folder_are_found(tmp_path, chosen, others):
    put(tmp_path, {chosen: WEIGHTS, "config.json": "{}", "LICENSE": "Permission is"} | dict.fromkeys(others, OTHER))
    same(tk.read(tmp_path), WEIGHTS)


@pytest.mark.parametrize("names", [("model", "safetensors"), ("pytorch_model", "bin"), ("llm", "safetensors")])
def test_shards_are_joined_from_the_folder_the_index_or_their_names(tmp_path, names):
    index = sharded(tmp_path, *names)
    same(tk.read(tmp_path), WEIGHTS)
    same(tk.read(index), WEIGHTS)
    index.unlink()
    same(tk.read(tmp_path), WEIGHTS)


@pytest.mark.parametrize("stray", ["manifest.json", "vocab.index.json", "model.index.json"])
@pytest.mark.parametrize("layout", ["one file", "shards", "shards of another name", "loose file"])
def test_other_json_beside_the_weights_is_ignored(tmp_path, layout, stray):
    match layout:
        case "one file":
            put(tmp_path, {"model.safetensors": WEIGHTS})
        case "shards":
            sharded(tmp_path)
        case "shards of another name":
            sharded(tmp_path, "llm")
        case "loose file":
            put(tmp_path, {"net.pt": WEIGHTS})
    put(tmp_path, {"config.json": "{}", stray: '{"hello": 0, "world": 1}'})
    tree = formats.parse(LocalStore(tmp_path)).tree
    same({name: tensor.load() for name, tensor in tree.items()}, WEIGHTS)


def test_links_to_blobs_are_followed(tmp_path):
    index = sharded(tmp_path / "snapshot")
    for number, path in enumerate(list(index.parent.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    same(tk.read(index.parent), WEIGHTS)
    same(tk.read(index), WEIGHTS)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_damage(tmp_path, indexed):
    index = sharded(tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    if not indexed:
        index.unlink()
    with pytest.raises(tk.DamagedError, match=r"00002-of-00002\.safetensors is missing"):
        tk.read(tmp_path)


@pytest.mark.parametrize("name", ["../w.bin", "{}/w.bin", "a/../../w.bin", "..\\w.bin", "a\0"])
def test_an_index_cannot_lead_outside_its_folder(tmp_path, name):
    index = json.dumps({"weight_map": {"a.weight": name.format(tmp_path)}})
    put(tmp_path, {"w.bin": WEIGHTS, "in/model.safetensors.index.json": index})
    with pytest.raises(tk.DamagedError, match="not a path inside"):
        tk.read(tmp_path / "in")


def test_a_corrupt_index_raises_only_our_errors(tmp_path):
    assert refusals(sharded(tmp_path), tmp_path) > 50


@pytest.mark.parametrize("stems", [("model", "optim", "train"), ("generator", "critic", "optimizer")])
def test_parts_are_keyed_by_their_stems(tmp_path, stems):
    parts = {stem: {"value": torch.tensor(number)} for number, stem in enumerate(stems)}
    same(tk.read(put(tmp_path, {f"{stem}.pt": part for stem, part in parts.items()})), parts)


def test_only_a_part_that_does_not_matter_may_be_unreadable(tmp_path):
    put(tmp_path, {"model.safetensors": WEIGHTS, "optimizer.pt": OTHER, "training_args.bin": ""})
    with pytest.warns(tk.TorchkeepWarning, match="training_args"):
        assert set(tk.read(tmp_path)) == {"model", "optimizer"}
    with pytest.raises(tk.DamagedError, match=r"optimizer\.pt is empty"):
        tk.read(put(tmp_path, {"optimizer.pt": ""}))


def test_deepspeed_latest_is_followed(tmp_path):
    states = {f"step{n}/mp_rank_00_model_states.pt": {"module": WEIGHTS, "global_steps": n} for n in (1, 2, 3)}
    put(tmp_path, states | {"latest": "step2", "step2/zero_pp_rank_0_mp_rank_00_optim_states.pt": OTHER})
    same(tk.read(tmp_path), {"module": WEIGHTS, "global_steps": 2})
    assert tk.read(tmp_path / "step3")["global_steps"] == 3
    with pytest.raises(tk.UnsupportedError, match="split over 2 files"):
        tk.read(put(tmp_path, {"step2/mp_rank_01_model_states.pt": OTHER}))
    with pytest.raises(tk.DamagedError, match="not a path inside"):
        tk.read(put(tmp_path, {"latest": "../step2"}))


def test_a_file_called_latest_is_damage_only_in_a_folder_of_deepspeeds(tmp_path):
    same(tk.read(put(tmp_path, {"net.pt": WEIGHTS, "latest": "1000"})), WEIGHTS)
    with pytest.raises(tk.DamagedError, match="`latest` names 1000"):
        tk.read(put(tmp_path, {"zero_to_fp32.py": ""}))


@pytest.mark.parametrize(("updates", "skipped", "is_doubted"), [(11, 0, False), (7, 3, False), (5, 0, True)])
def test_deepspeeds_first_and_skipped_updates_cast_no_doubt_on_its_step(tmp_path, run, updates, skipped, is_doubted):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    for _ in range(updates):
        optimizer.step()
    states = {"module": model.state_dict(), "optimizer": optimizer.state_dict(), "buffer_names": []}
    put(tmp_path, {"tag/mp_rank_00_model_states.pt": states | {"global_steps": 10, "skipped_steps": skipped}})
    with (
        tk.Checkpointer(run, {"model": model, "optimizer": optimizer}) as ckpt,
        pytest.warns(tk.InexactWarning) as said,
    ):
        assert ckpt.resume(initial=tmp_path / "tag").step == 10
    assert ("the optimizer's own count" in str(said[0].message)) == is_doubted


@pytest.mark.parametrize(
    "names",
    [
        ["step100.pth", "step200.pth"],
        ["checkpoint-500/model.safetensors", "checkpoint-1000/model.safetensors"],
        ["model_1.safetensors", "model_2.safetensors"],
        ["model.pt", "resnet.pt"],
        ["best.pt", "last.pt", "optimizer.pt"],
    ],
)
def test_separate_checkpoints_are_listed_to_pick_from(tmp_path, names):
    with pytest.raises(tk.UsageError, match="Pick one") as caught:
        tk.read(put(tmp_path, dict.fromkeys(names, WEIGHTS)))
    assert all(name.partition("/")[0] in str(caught.value) for name in names)


@pytest.mark.parametrize("files", [{}, {"config.json": "{}"}])
def test_a_folder_without_a_checkpoint(tmp_path, files):
    with pytest.raises(tk.NotFoundError, match="no checkpoint"):
        tk.read(put(tmp_path, files))


@pytest.mark.slow
def test_folders_that_hugging_face_libraries_write(tmp_path):
    import accelerate
    import peft
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, tie_word_embeddings=False)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    assert (tmp_path / "shards/model.safetensors.index.json").exists()
    same(tk.read(tmp_path / "shards"), dict(model.state_dict()))

    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, save_steps=2, report_to=[], use_cpu=True)
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 16
    transformers.Trainer(model, arguments, train_dataset=data).train()
    read = tk.read(tmp_path / "checkpoint-2")
    assert set(read) == {"model", "optimizer", "scheduler", "trainer_state", "rng_state", "training_args"}
    assert read["trainer_state"]["global_step"] == read["training_args"].max_steps == 2
    same(read["model"], dict(model.state_dict()))

    accelerator, second = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 2)
    accelerator.prepare(torch.nn.Linear(3, 3), second, torch.optim.SGD(second.parameters(), lr=0.5))
    accelerator.save_state(tmp_path / "accelerate")
    read = tk.read(tmp_path / "accelerate")
    assert set(read) == {"model", "model_1", "optimizer", "random_states_0"}
    same(read["model_1"], dict(second.state_dict()))

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    same(tk.read(tmp_path / "adapter"), peft.get_peft_model_state_dict(adapted, save_embedding_layers=False))
