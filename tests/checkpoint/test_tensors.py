import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import torchkeep as tk
from tests.runs import contents, resume_elsewhere, save_once, train, training
from tests.sameness import assert_same, by_key

pytestmark = pytest.mark.filterwarnings("ignore:.*([sS]parse|quantize|TypedStorage).*:UserWarning")

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32),
    *(torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
]


def dense():
    square, wave = torch.randn(5, 5), torch.randn(3, 2, dtype=torch.complex64)
    return {
        "whole": square,
        "transposed": square.t(),
        "first rows": square[:2],
        "last rows": square[-2:],
        "sliced": square[1::2, 1:4],
        "reinterpreted": square.view(torch.int32),
        "channels last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "complex": wave,
        "conjugated": wave.conj(),
        "imaginary": wave.imag,
        "negated": wave.conj().imag,
        "zero size": torch.empty(0, 3),
        "another zero size": torch.empty(2, 0, dtype=torch.int64),
        "no dimensions": torch.randn(()),
        "not finite": torch.tensor([torch.nan, torch.inf, -0.0]),
        **{str(dtype): (torch.rand(3) * 100).to(dtype) for dtype in DTYPES},
    }


def exotic():
    square = torch.randn(4, 4).relu()
    return {
        "expanded": torch.randn(3, 1).expand(3, 4),
        "coo": square.to_sparse(),
        "hybrid coo": square.to_sparse(1),
        "uncoalesced": torch.sparse_coo_tensor([[0, 0, 2]], torch.randn(3), (4,)),
        "empty coo": torch.zeros(2, 2).to_sparse(),
        "csr": square.to_sparse_csr(),
        "csc": square.to_sparse_csc(),
        "bsr": square.to_sparse_bsr((2, 2)),
        "per tensor": torch.quantize_per_tensor(square, 0.1, 3, torch.quint8),
        "per channel": torch.quantize_per_channel(square, torch.rand(4) + 0.1, torch.arange(4), 1, torch.qint8),
    }


def empty():
    return {"extra": {}}


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("tensors", [dense, exotic])
def test_every_kind_of_tensor_comes_back_equal(run, tensors, background):
    extra = tensors()
    path = save_once(run, {"extra": extra}, background=background)
    assert_same(tk.read(path)["extra"], extra)
    resume_elsewhere(run, empty, then=Expect(path))
    assert load_file(path / "extra.safetensors")


class Expect:
    """Compares in the resuming process, since not every tensor survives pickling."""

    def __init__(self, path):
        self.path = path

    def __call__(self, state):
        assert_same(state.pop("extra"), tk.read(self.path)["extra"])


def strided():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    model.register_buffer("columns", torch.randn(4, 6)[:, ::2])
    model.register_buffer("positions", torch.randint(1000, (5,)).expand(1, 5))
    model.register_buffer("adjacency", torch.randn(4, 4).relu().to_sparse())
    return {
        "model": model,
        "transposed": torch.randn(1100, 1000).t(),
        "conjugated": torch.randn(3, dtype=torch.complex64).conj(),
        "scalar": nn.Parameter(torch.randn(())),
    }


def strides(state):
    return [state["model"].weight.stride(), state["model"].columns.stride(), state["transposed"].stride()]


def test_live_tensors_are_filled_in_place_and_keep_their_strides(run):
    state = strided()
    save_once(run, state)
    outcome = resume_elsewhere(run, strided, then=strides)
    assert_same(outcome.state, contents(state))
    assert outcome.result == strides(state)


def quantised():
    return {"model": torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))}


def predict(state):
    return state.pop("model")(torch.eye(4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_quantised_model_predicts_the_same(run):
    state = quantised()
    save_once(run, state)
    assert_same(resume_elsewhere(run, quantised, then=predict).result, predict(state))


def language_model():
    model = nn.ModuleDict({"embed": nn.Embedding(1000, 64), "head": nn.Linear(64, 1000, bias=False)})
    model.head.weight = model.embed.weight
    return {"model": model}


def test_tied_weights_are_stored_once_and_read_back_tied(run):
    state = language_model()
    weight = state["model"].embed.weight
    path = save_once(run, state)
    assert (path / "model.safetensors").stat().st_size < 1.1 * weight.nbytes
    stored = tk.read(path)["model"]
    assert stored["head.weight"].data_ptr() == stored["embed.weight"].data_ptr()
    assert_same(resume_elsewhere(run, language_model).state, contents(state))


def test_a_small_view_does_not_store_its_whole_storage(run):
    path = save_once(run, {"view": torch.randn(1_000_000)[:10]})
    assert (path / "view.safetensors").stat().st_size < 20_000


@pytest.mark.parametrize("background", [True, False])
def test_stock_safetensors_opens_the_model_under_its_own_names(run, background):
    state = training()
    state["model"].register_buffer("flags", torch.tensor([True, False, True]))
    state["model"].register_buffer("narrow", torch.randn(3).bfloat16())
    state["model"].register_buffer("nothing", torch.empty(0))
    state["model"].register_buffer("count", torch.tensor(7))
    train(state)
    path = save_once(run, state, background=background)
    assert_same(by_key(load_file(path / "model.safetensors")), contents(state["model"]))
    with safe_open(path / "model.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"
    assert len(load_file(path / "optimizer.safetensors")) == 4 * 3
