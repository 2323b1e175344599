"""`attributes(obj)` with no names."""

import copy
import logging
import threading
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.runs import collected_warnings, save_once
from tests.state.restarts import assert_exact, run_until, update
from torchkeep.tools.comparing import differences


def wrapped(gymnasium, name):
    wrappers = gymnasium.wrappers
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(gymnasium.make(name, max_episode_steps=7)))
    return wrappers.FrameStackObservation(wrappers.TransformReward(env, lambda reward: 2 * reward), 3)


ENVIRONMENTS = {
    "cart pole": lambda gymnasium: wrapped(gymnasium, "CartPole-v1"),
    "pendulum": lambda gymnasium: wrapped(gymnasium, "Pendulum-v1"),
    "frozen lake": lambda gymnasium: gymnasium.make("FrozenLake-v1"),
    "blackjack": lambda gymnasium: gymnasium.make("Blackjack-v1"),
    "vector": lambda gymnasium: gymnasium.vector.SyncVectorEnv([lambda: wrapped(gymnasium, "CartPole-v1")] * 2),
}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_a_gymnasium_environment_resumes_exactly(tmp_path, name):
    gymnasium = pytest.importorskip("gymnasium")

    def build():
        env = ENVIRONMENTS[name](gymnasium)

        def take_step(step):
            if step == 0:  # so a resumed environment has never been reset, and has no generators yet
                env.reset(seed=1)
                env.action_space.seed(2)
            observation, reward, ended, cut_off, _ = env.step(env.action_space.sample())
            result = copy.deepcopy((observation, reward))
            if name != "vector" and (ended or cut_off):
                env.reset()
            return result

        return {"env": tk.attributes(env)}, take_step

    assert_exact(tmp_path, build, (5, 11), 30)


class Walker:
    __slots__ = ("place", "rng", "world")

    def __init__(self, world):
        self.world, self.place, self.rng = world, 0.0, None


class World:
    def __init__(self):
        self.walkers = [Walker(self), Walker(self)]
        self.current = self.walkers[0]
        self.rng = None
        self.visits = defaultdict(lambda: np.zeros(2))
        self.trail = self.same_trail = []
        self.lock, self.log, self.rule = threading.Lock(), logging.getLogger("world"), abs

    def step(self, step):
        if self.rng is None:
            self.rng = np.random.default_rng(0)
        if step == 2:
            self.walkers.append(Walker(self))
        self.current.rng = self.rng
        self.current.place += self.rule(self.current.rng.normal())
        self.current = self.walkers[(step + 2) % len(self.walkers)]
        self.visits[step % 6] += self.rng.normal()
        self.trail.append(step)
        assert all(walker.world is self for walker in self.walkers)
        return [walker.place for walker in self.walkers], self.visits[step % 6].copy(), len(self.same_trail)


def world_run():
    world = World()
    return {"world": tk.attributes(world)}, world.step


def test_shared_objects_cycles_and_new_objects_come_back_as_they_were(tmp_path):
    assert_exact(tmp_path, world_run)


def test_held_objects_are_filled_in_place_also_under_a_listed_name(run):
    saved, world = World(), World()
    saved.walkers[1].place = 3.0
    save_once(run, {"world": tk.attributes(saved, "walkers")})
    walker = world.walkers[1]
    with tk.Checkpointer(run, {"world": tk.attributes(world, "walkers")}) as ckpt:
        ckpt.resume()
    assert (world.walkers[1], walker.place, walker.world) == (walker, 3.0, world)


class Agent:
    def __init__(self):
        self.learner = Walker(None)
        self.learner.place = self.policy = nn.Linear(4, 4)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.1)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls


def test_modules_and_optimizers_in_the_object_go_to_their_handlers(tmp_path):
    def build():
        agent = Agent()
        return {"agent": tk.attributes(agent)}, lambda _: update(agent.policy, agent.optimizer)

    assert_exact(tmp_path, build)


def test_all_attributes_of_a_module_may_stand_beside_the_module(tmp_path):
    def build():
        model = Counting()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        return {"model": model, "more": tk.attributes(model), "optim": optimizer}, lambda _: update(model, optimizer)

    assert_exact(tmp_path, build)


@pytest.mark.parametrize("skip", ["place", "walkers[0].place", "*.pla*"])
def test_what_cannot_be_stored_is_refused_until_it_is_skipped(run, skip):
    world = World()
    world.current.place = iter([1])
    with pytest.raises(tk.UnsupportedError, match=r"skip=\['walkers\[0\]\.place'\]"):
        save_once(run, {"world": tk.attributes(world)})
    save_once(run, {"world": tk.attributes(world, skip=skip)})


def test_what_is_skipped_now_is_not_restored(run):
    run_until(run, world_run, 2)
    world = World()
    with tk.Checkpointer(run, {"world": tk.attributes(world, skip=["place", "visits"])}) as ckpt:
        ckpt.resume()
    assert (world.walkers[0].place, dict(world.visits), world.trail) == (0.0, {}, [0, 1])


def test_other_code_than_the_saved_run_had_is_a_warning(run):
    world = World()
    world.rule = round
    save_once(run, {"world": tk.attributes(world)})
    with collected_warnings() as messages, tk.Checkpointer(run, {"world": tk.attributes(World())}) as ckpt:
        ckpt.resume()
    assert len(messages) == 1
    assert "world.rule held round" in messages[0]


@pytest.mark.parametrize("value", [{}, 3, np.zeros(2), torch.optim.SGD([torch.zeros(1)])], ids=type)
def test_an_object_with_data_outside_its_attributes_is_refused(value):
    with pytest.raises(tk.UsageError, match="outside its plain attributes"):
        tk.attributes(value)


class Closing:
    def __del__(self):
        pass


def test_no_object_with_a_finaliser_is_made_from_a_file(run):
    world = World()
    world.extra = Closing()
    save_once(run, {"world": tk.attributes(world)})
    assert isinstance(tk.read(run)["world"]["extra"], tk.Record)
    with (
        tk.Checkpointer(run, {"world": tk.attributes(World())}) as ckpt,
        pytest.raises(tk.MismatchError, match="extra"),
    ):
        ckpt.resume()


def test_the_tools_keep_and_compare_plain_objects(tmp_path):
    run_until(tmp_path / "run", world_run, 3)
    converted = tk.convert(tmp_path / "run", tmp_path / "copy", to="torchkeep")
    assert '"plain-objects"' in (converted / "manifest.json").read_text()
    assert differences(tmp_path / "run", converted) == []
    contents = tk.read(converted)["world"]
    assert contents["current"] is contents["walkers"][1]
    run_until(tmp_path / "run", world_run, 4)
    assert "world.walkers.1.place" in [each.name for each in differences(converted, tmp_path / "run")]
