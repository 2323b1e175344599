"""Keeping what looks like a secret out of manifests and logs."""

import re
from collections.abc import Sequence

MASK = "***"

_SERVICES = "wandb|neptune|comet|mlflow|openai|anthropic|aws|hf|hub|huggingface|github|gitlab|slack|credentials?"
# "token" alone is a credential, but most names with it, such as `pad_token` or `max_tokens`, belong to a tokenizer.
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|pwd|secrets?|credentials?|authorization|connection_string|db_pass"
    rf"|(api|access|secret|private|account|auth|license|{_SERVICES})_?keys?(_id)?"
    rf"|(api|access|auth|bearer|session|refresh|sas|bot|{_SERVICES})_?token)$|^token$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)([^/\s]*:\S*|[^/\s]+)(?=@)|(?<=Bearer )\S+"
    r"|(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|sk-(proj-|ant-(api\d+-)?)?\w{20,}[\w-]*|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16})"
)
_ASSIGNED = re.compile(r"""(?<![\w.-])([\w.-]+)(=|["']\s*:\s*)(?=.)""")


def is_secret(name: str) -> bool:
    """`name` may be a dotted path, or a flag."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")
    return _SECRET_NAME.search(words) is not None or name.endswith((".token", "storage_options.key"))


def masked(text: str) -> str:
    """Nothing says where a secret's value ends, so all that follows its name goes."""
    text = _SECRET_TEXT.sub(MASK, text)
    for found in _ASSIGNED.finditer(text):
        if is_secret(found[1]) or ("://" in text and re.fullmatch(r"sig|key|.*signature", found[1], re.IGNORECASE)):
            return text[: found.end()] + MASK
    return text


def masked_command(words: Sequence[str]) -> list[str]:
    def is_value_of(flag: str, word: str) -> bool:
        return flag.startswith("-") and "=" not in flag and is_secret(flag) and not word.startswith("--")

    return [MASK if is_value_of(flag, word) else masked(word) for flag, word in zip(["", *words], words, strict=False)]
