import torch

import torchkeep as tk
from tests.cli.commands import torchkeep


def test_sums_are_wide_and_integers_come_from_the_last(tmp_path):
    paths = [tmp_path / f"{n}.pt" for n in range(3)]
    for n, value in enumerate([1e9, 3.0, -1e9]):
        torch.save({"a.w": torch.tensor([value]), "a.n": torch.tensor(n)}, paths[n])
    mean = torch.load(tk.average(paths, tmp_path / "mean.pt"))
    torch.testing.assert_close(mean, {"a.w": torch.tensor([1.0]), "a.n": torch.tensor(2)}, rtol=0, atol=0)

    torch.save({"a.w": torch.zeros(2), "a.n": torch.tensor(0)}, paths[0])
    outcome = torchkeep("average", *paths, "-o", tmp_path / "no.pt")
    assert (outcome.status, "a.w is float (2,) and float (1,)" in outcome.err) == (2, True)
    assert not (tmp_path / "no.pt").exists()


def test_the_last_or_best_of_a_run(tmp_path):
    model, run, out = torch.nn.Linear(1, 1), tmp_path / "run", tmp_path / "mean.safetensors"
    with tk.Checkpointer(run, {"model": model}, keep=[tk.Last(9), tk.Best("loss", mode="min")]) as ckpt:
        for step, loss in {1: 0.2, 2: 0.1, 4: 0.9, 8: 0.5}.items():
            model.weight.data.fill_(step)
            ckpt.save(step, metrics={"loss": loss})
    for words, mean in {"--last 2": 6, "--best 2": 1.5, "--best 1 --metric loss --mode max": 4}.items():
        assert torchkeep("average", run, "-o", out, "--force", *words.split()).status == 0
        assert tk.read(out)["weight"].item() == mean
    assert "has 4 checkpoints" in torchkeep("average", run, "-o", out, "--force", "--last", 5).err
