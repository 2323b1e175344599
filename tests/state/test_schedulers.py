from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import assert_continues, contents, save_once, train, training
from tests.sameness import assert_same


class WarmUp(lr.LRScheduler):
    """Its inherited `state_dict` holds the other scheduler as a live object."""

    def __init__(self, optimizer, steps, after):
        self.steps, self.after = steps, after
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / (self.steps + 1) for rate in self.base_lrs]

    def step(self):
        if self.last_epoch < self.steps:
            super().step()
        else:
            self.after.step()


class Configured(lr.LRScheduler):
    def __init__(self, optimizer, config):
        self.config = config
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.config["decay"]["rate"] ** self.last_epoch for rate in self.base_lrs]


def omegaconf(values):
    from omegaconf import OmegaConf

    return OmegaConf.create(values)


SCHEDULERS = {
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, 0.1, total_iters=7), lr.CosineAnnealingLR(o, 9)], [7]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, 7), lr.ExponentialLR(o, 0.9)]),
    "milestones": lambda o: lr.MultiStepLR(o, [2, 7, 7, 9]),
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 1 / (1 + step)),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=20),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, step_size_up=3, mode="triangular2"),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=2),
    "swa": lambda o: swa_utils.SWALR(o, 0.05, anneal_epochs=8),
    "warm-up": lambda o: WarmUp(o, 2, lr.CosineAnnealingLR(o, 12)),
    "config dict": lambda o: Configured(o, {"decay": {"rate": 0.9}}),
    "config object": lambda o: Configured(o, omegaconf({"decay": {"rate": 0.9}})),
}


def scheduled(kind, backwards=False):
    state = training()
    state["scheduler"] = SCHEDULERS[kind](state["optimizer"])
    return dict(reversed(state.items())) if backwards else state


def follow_schedule(state):
    rates = []
    for _ in range(5):
        train(state, 1)
        state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], lr.ReduceLROnPlateau))
        rates.append(state["optimizer"].param_groups[0]["lr"])
    return rates, contents(state["model"])


def resume_schedule(run, kind, backwards):
    state = scheduled(kind, backwards)
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.resume()
        outcome = follow_schedule(state)
        ckpt.save(2)
    return outcome


@pytest.mark.parametrize(
    ("kind", "backwards"), [*((kind, False) for kind in SCHEDULERS), ("sequential", True), ("warm-up", True)]
)
def test_every_later_learning_rate_equals_the_unbroken_runs(run, kind, backwards):
    state = scheduled(kind)
    follow_schedule(state)
    save_once(run, state)
    assert_same(in_new_process(resume_schedule, run, kind, backwards), follow_schedule(state))


def averaged():
    state = training()
    return state | {"ema": swa_utils.AveragedModel(state["model"])}


def average(state):
    for _ in range(3):
        train(state, 1)
        state["ema"].update_parameters(state["model"])


def test_an_averaged_model_continues(run):
    assert_continues(run, averaged, average)


def scaled():
    return training() | {"scaler": torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)}


def train_scaled(state):
    scales = []
    for _ in range(3):
        state["optimizer"].zero_grad()
        state["scaler"].scale(state["model"](torch.randn(8, 4)).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        scales.append(state["scaler"].get_scale())
    return scales


def test_a_gradient_scaler_continues(run):
    assert_continues(run, scaled, train_scaled)


def with_scaler(enabled):
    return training() | {"scaler": torch.amp.GradScaler("cpu", enabled=enabled)}


def test_a_disabled_scaler_has_an_empty_state_and_is_accepted(run):
    assert_continues(run, partial(with_scaler, False))
