"""Names near the line between a secret and one of a model's words."""

import pytest

import torchkeep as tk
from tests.runs import marked, save_once

SECRET = "s3cr3t0123456789abcdef"


@pytest.mark.parametrize(
    "config",
    [
        {"job_template": f"export WANDB_API_KEY={SECRET}"},
        {"modules": [{"token": SECRET}]},
        {"pod_template": {"env": [{"name": "HF_TOKEN", "value": SECRET}]}},
        {"headers": [f"Bearer {SECRET}"]},
        *({name: SECRET} for name in ("HF_READ_TOKEN", "VAULT_TOKEN", "oauth_token", "PGPASSWORD", "api_key_prod")),
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_secret_is_masked(run, config):
    assert SECRET not in (save_once(run, marked(), config=config) / "manifest.json").read_text()


def test_labels_that_begin_like_a_header_are_kept(run):
    config = {"label2id": {"Bearer Bond": 0, "Bearer Share": 1}, "id2label": {0: "Bearer Bond", 1: "Bearer Share"}}
    save_once(run, marked(), config=config)
    assert tk.find(run).config == config
