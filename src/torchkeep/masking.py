"""Keeping what looks like a secret out of manifests and logs."""

import re
from collections.abc import Sequence

MASK = "***"

# "token" alone is a credential, but most names with it, such as `pad_token` or `max_tokens`, belong to a tokenizer.
_SECRET_NAME = re.compile(
    r"(.*_)?(password|passwd|passphrase|pwd|secret|credentials?|authorization|connection_string)"
    r"|(.*_)?(api|access|secret|private|account|auth|license|wandb|openai|aws)_?key(_id)?"
    r"|((.*_)?(api|access|auth|bearer|session|refresh|sas|hf|hub|huggingface|github|gitlab|wandb|slack|bot)_?)?token"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # user:password@host
    r"|(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|sk-(proj-|ant-)?\w{20,}[\w-]*|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16})"
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^&?\s]+)")


def is_secret(name: object) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name).rpartition(".")[2]).lower())
    return _SECRET_NAME.fullmatch(words.strip("_")) is not None


def masked(text: str) -> str:
    def assignment(found: re.Match[str]) -> str:
        signs_a_url = "://" in text and re.fullmatch(r"sig|key|.*signature", found[1], re.IGNORECASE)
        return f"{found[1]}={MASK}" if signs_a_url or is_secret(found[1]) else found[0]

    return _ASSIGNMENT.sub(assignment, _SECRET_TEXT.sub(MASK, text))


def masked_command(words: Sequence[str]) -> list[str]:
    return [
        MASK
        if before.startswith("-") and "=" not in before and is_secret(before) and word[:2] != "--"
        else masked(word)
        for before, word in zip(["", *words], words, strict=False)
    ]
