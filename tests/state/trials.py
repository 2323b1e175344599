"""Runs a set-up unbroken and resumed, and says whether the two agree and what torchkeep warned of.

A set-up is a function that returns a state and a `step(index)`, whose result shows what training has come to.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.runs import collected_warnings


def trial(directory, set_up, stop=3, end=6):
    def run(first_step, saves):
        torch.manual_seed(0)
        state, step = set_up()
        results = []
        with tk.Checkpointer(directory, state) as ckpt:
            assert ckpt.resume(first_step or None).step == first_step
            for index in range(first_step, end):
                results.append(torch.as_tensor(step(index)).detach().clone())
                if index + 1 in saves:
                    ckpt.save(index + 1)
        return results

    with collected_warnings() as warnings:
        unbroken = run(0, saves=(stop, end))
    with collected_warnings() as later_warnings:
        resumed = run(stop, saves=(end,))
    is_exact = all(map(torch.equal, unbroken[stop:], resumed))
    return SimpleNamespace(is_exact=is_exact, warnings=warnings, later_warnings=later_warnings)


def assert_exact_and_silent(directory, set_up):
    outcome = trial(directory, set_up)
    assert outcome.warnings + outcome.later_warnings == [], outcome
    assert outcome.is_exact, "the resumed run differs"


def trainer(model, loss=None, *, optimizer=None, after=None, **more):
    """A set-up's result for a model. `after(index)` runs after each update, and what it returns is compared too."""
    if optimizer is None:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if loss is None:

        def loss():
            return (model(torch.randn(6, 4)) - 1).square().mean()

    def step(index):
        model.train()
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        shown = after(index) if after else None
        if isinstance(shown, torch.Tensor):
            return torch.cat([value.reshape(1), shown.flatten()])
        return value

    return {"model": model, "optimizer": optimizer, **more}, step


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))


def tokens(length=8):
    return torch.randint(3, 32, (2, length))


_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 32,
}
_FAMILIES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "bert": _DECODER,
    "llama": _DECODER,
    "gemma2": {**_DECODER, "sliding_window": 4},
    "mixtral": {**_DECODER, "num_local_experts": 2, "output_router_logits": True},
    "qwen3": _DECODER,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}


def language_model(family, **settings):
    transformers = pytest.importorskip("transformers")
    special = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **{**special, **_FAMILIES[family], **settings})
    kind = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}.get(family, "AutoModelForCausalLM")
    return getattr(transformers, kind).from_config(config)


def language_trainer(model, **options):
    def loss():
        batch = tokens()
        return model(input_ids=batch, labels=batch).loss

    return trainer(model, loss, **options)


def with_adapter(kind, **settings):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **settings)
    return peft.get_peft_model(language_model("llama"), config)
