"""State that no `state_dict` has: flags, buffers, metrics and an Accelerator's count."""

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.runs import collected_warnings, network, save_once
from tests.state.restarts import assert_exact, run_until, update

pytestmark = pytest.mark.slow


def flags(model):
    return [parameter.requires_grad for parameter in model.parameters()]


@pytest.mark.parametrize("starts_frozen", [True, False])
@pytest.mark.parametrize("holder", ["module", "entry", "dict", "optimizer"])
def test_a_flag_that_training_changes_comes_back(tmp_path, starts_frozen, holder):
    def build():
        model, scale = network(), nn.Parameter(torch.ones(4))
        target = model.body if holder == "module" else scale
        target.requires_grad_(not starts_frozen)
        optimizer = torch.optim.Adam([*model.parameters(), scale], 0.1)

        def take_step(step):
            if step == 1:
                target.requires_grad_(starts_frozen)
            return update(lambda inputs: model(inputs) * scale, optimizer)

        extra = {"entry": scale, "dict": {"scale": scale}}.get(holder)
        return {"model": model, "optimizer": optimizer, "extra": extra}, take_step

    assert_exact(tmp_path, build)


def test_a_flag_that_only_the_script_changed_stays(run):
    with tk.Checkpointer(run, {"model": (model := network())}) as ckpt:
        model.fc.bias.requires_grad_(False)
        ckpt.save(1)
    model = network()
    model.body.requires_grad_(False)
    with tk.Checkpointer(run, {"model": model}) as ckpt:
        ckpt.resume()
    assert flags(model) == [False, False, True, False]


class Memory(nn.Linear):
    """Its buffer is built as `first`, and changed by `change` in each forward pass."""

    def __init__(self, first, change, persistent):
        super().__init__(4, 4)
        self.change = change
        if first != "unregistered":
            self.register_buffer("memory", FIRSTS[first](), persistent=persistent)

    def forward(self, inputs):
        self.change(self, inputs.detach())
        if self.memory is None:
            return super().forward(inputs)
        return super().forward(inputs) + self.memory.sum()


def in_place(module, inputs):
    module.memory.add_(inputs.mean())


def through_data(module, inputs):
    module.memory.data.add_(inputs.mean())


def grow(module, inputs):
    if not hasattr(module, "memory"):
        module.register_buffer("memory", None, persistent=False)
    module.memory = inputs[:1].clone() if module.memory is None else torch.cat([module.memory, inputs[:1]])


def drop(module, inputs):
    module.memory = None


FIRSTS = {"none": lambda: None, "empty": lambda: torch.empty(0, 4), "ones": lambda: torch.ones(1, 4)}
BUFFERS = [("ones", in_place), ("ones", through_data), ("ones", grow), ("empty", grow), ("none", grow), ("ones", drop)]


@pytest.mark.parametrize("wrap", [lambda model: model, tk.subset], ids=["whole", "subset"])
@pytest.mark.parametrize(
    ("first", "change", "persistent"),
    [(*case, persistent) for case in BUFFERS for persistent in (True, False)] + [("unregistered", grow, False)],
)
def test_a_buffer_that_training_changes_comes_back(tmp_path, first, change, persistent, wrap):
    def build():
        model = nn.Sequential(Memory(first, change, persistent), nn.BatchNorm1d(4))  # that has load code of its own
        return {"model": wrap(model)}, lambda _: model[0](torch.randn(2, 4)).detach()

    assert_exact(tmp_path, build)


def register_late(module, inputs):
    if not hasattr(module, "memory"):
        module.register_buffer("memory", inputs[:1].clone())


def widen(module, inputs):
    module.memory = module.memory.double() + inputs.double().mean() / 3


@pytest.mark.parametrize(("first", "change"), [("unregistered", register_late), ("ones", widen)])
def test_a_persistent_buffer_that_training_adds_or_casts_comes_back(tmp_path, first, change):
    def build():
        model = Memory(first, change, persistent=True)
        return {"model": model}, lambda _: (model(torch.randn(2, 4)).detach(), model.memory.clone())

    assert_exact(tmp_path, build)


def test_a_replaced_buffer_leaves_alone_the_tensor_that_was_built(tmp_path):
    def build():
        model = Memory("ones", lambda module, inputs: setattr(module, "memory", inputs[:1].clone()), persistent=False)
        original = model.memory
        return {"model": model}, lambda _: (model(torch.randn(2, 4)).detach(), original.clone())

    assert_exact(tmp_path, build)


def test_a_buffer_that_never_changes_is_not_stored_and_follows_the_script(run):
    path = save_once(run, {"model": Memory("ones", in_place, persistent=False)})
    assert "memory" not in (path / "model.index.json").read_text()
    model = Memory("empty", in_place, persistent=False)
    with tk.Checkpointer(run, {"model": model}) as ckpt, pytest.warns(tk.InexactWarning, match=r"model\.memory"):
        ckpt.resume()
    assert model.memory.shape == (0, 4)


@pytest.mark.parametrize("first", ["none", "empty"])
def test_a_buffer_that_the_script_builds_otherwise_is_still_a_mismatch(run, first):
    save_once(run, {"model": Memory("ones", in_place, persistent=True)})
    with (
        tk.Checkpointer(run, {"model": Memory(first, in_place, persistent=True)}) as ckpt,
        pytest.raises(tk.MismatchError, match="memory"),
    ):
        ckpt.resume()


def test_load_weights_takes_a_buffer_that_has_grown(run):
    with tk.Checkpointer(run, {"model": (trained := Memory("none", grow, persistent=True))}) as ckpt:
        trained(torch.randn(2, 4))
        ckpt.save(1)
    model = Memory("none", grow, persistent=True)
    tk.load_weights(model, run)
    assert torch.equal(model.memory, trained.memory)


@pytest.mark.parametrize(("first", "change"), BUFFERS)
@pytest.mark.parametrize("persistent", [True, False])
def test_going_back_in_a_running_job_undoes_later_changes(run, first, change, persistent):
    model = Memory(first, change, persistent)
    with tk.Checkpointer(run, {"model": model}) as ckpt:
        ckpt.save(1)
        model(torch.randn(2, 4))
        model.bias.requires_grad_(False)
        ckpt.resume()
    assert repr(model.memory) == repr(FIRSTS[first]())
    assert flags(model) == [True, True]


def test_buffers_that_are_built_in_another_order_get_no_warning(run):
    def build(*names):
        return nn.ModuleDict({name: Memory("ones", in_place, persistent=False) for name in names})

    save_once(run, {"model": build("a", "b")})
    with tk.Checkpointer(run, {"model": build("b", "a")}) as ckpt:
        assert ckpt.resume().step == 1


def test_a_load_into_a_meta_model_names_the_buffers_that_no_file_holds(run):
    trained = Memory("ones", in_place, persistent=False)
    save_once(run, {"model": trained})
    with torch.device("meta"):
        model, half_made = (Memory("ones", in_place, persistent=False) for _ in range(2))
    with pytest.raises(tk.MismatchError, match="non-persistent buffers memory"):
        tk.load_weights(model, run)
    with tk.Checkpointer(run, {"model": model}) as ckpt, pytest.raises(tk.MismatchError, match=r"model\.memory"):
        ckpt.resume()
    assert "non-persistent buffers memory" in str(tk.load_weights(model.to_empty(device="cpu"), run))
    model.to("meta").to_empty(device="cpu").memory.fill_(7)  # empty memory may happen to hold the right values
    with tk.Checkpointer(run, {"model": model}) as ckpt, pytest.warns(tk.InexactWarning, match=r"model\.memory"):
        assert "non-persistent buffers model.memory" in str(ckpt.resume().report)
    model.to("meta").to_empty(device="cpu").memory.fill_(1)
    with tk.Checkpointer(run, {"model": model}) as ckpt:
        ckpt.resume()
    assert "memory" not in str(tk.load_weights(trained, run))

    half_made.load_state_dict(trained.state_dict(), assign=True)
    with pytest.warns(tk.TorchkeepWarning, match="non-persistent buffers memory"):
        tk.load_weights(half_made, run)


METRICS = {
    "mean": lambda tm: tm.MeanSquaredError(),
    "list": lambda tm: tm.AUROC("binary"),
    "collection": lambda tm: tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary"), tm.MeanSquaredError()]),
    "running": lambda tm: tm.wrappers.Running(tm.MeanSquaredError(), window=4),
    "min max": lambda tm: tm.wrappers.MinMaxMetric(tm.MeanSquaredError()),
    "sum of two": lambda tm: tm.MeanSquaredError() + tm.MeanAbsoluteError(),
}


@pytest.mark.parametrize("kind", METRICS)
@pytest.mark.parametrize("inside_model", [True, False])
def test_a_metric_goes_on_from_its_running_values(tmp_path, kind, inside_model):
    torchmetrics = pytest.importorskip("torchmetrics")

    def build():
        metric = METRICS[kind](torchmetrics)

        def take_step(_):
            metric.update(torch.rand(6), torch.tensor([0, 1] * 3))
            return repr(metric.compute())

        return {"metric": nn.ModuleDict({"inner": metric}) if inside_model else metric}, take_step

    assert_exact(tmp_path, build)


@pytest.mark.parametrize("kind", ["mean", "collection"])
def test_a_metric_tracker_keeps_its_earlier_epochs(tmp_path, kind):
    torchmetrics = pytest.importorskip("torchmetrics")

    def build():
        tracker = torchmetrics.MetricTracker(METRICS[kind](torchmetrics), maximize=False)

        def take_step(step):
            if step % 2 == 0:
                tracker.increment()
            tracker.update(torch.rand(6), torch.tensor([0, 1] * 3))
            return repr(tracker.compute_all())

        return {"tracker": tracker}, take_step

    assert_exact(tmp_path, build)


def test_a_metric_that_the_script_has_changed_starts_again_with_a_warning(run):
    torchmetrics = pytest.importorskip("torchmetrics")
    save_once(run, {"model": network(), "metric": torchmetrics.ConfusionMatrix("multiclass", num_classes=3)})
    metric = torchmetrics.ConfusionMatrix("multiclass", num_classes=4)
    with collected_warnings() as messages, tk.Checkpointer(run, {"model": network(), "metric": metric}) as ckpt:
        ckpt.resume()
    assert metric.confmat.shape == (4, 4)
    assert len(messages) == 1
    assert "running values of metric" in messages[0]


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(True)  # noqa: SLF001
    module.state.GradientState._reset_state()  # noqa: SLF001


@pytest.mark.parametrize("scaler_is_entry", [True, False])
def test_an_accelerator_keeps_its_place_in_accumulation_and_its_scale(tmp_path, accelerate, scaler_is_entry):
    def build():
        accelerate.state.GradientState._reset_state()  # noqa: SLF001
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)  # Accelerate makes one only for a GPU
        model = network()
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))

        def take_step(_):
            with accelerator.accumulate(model):
                loss = model(torch.randn(4, 4)).square().mean()
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            return loss.item(), accelerator.scaler.get_scale()

        state = {"model": model, "optimizer": optimizer, "accelerator": accelerator}
        return state | {"scaler": accelerator.scaler if scaler_is_entry else None}, take_step

    assert_exact(tmp_path, build)


def test_none_of_this_needs_a_newer_reader(run):
    def build():
        model = Memory("none", grow, persistent=False)
        return {"model": model}, lambda _: model.requires_grad_(False)(torch.ones(1, 4))

    run_until(run, build, 2)
    assert '"requires": []' in (tk.find(run).path / "manifest.json").read_text()
