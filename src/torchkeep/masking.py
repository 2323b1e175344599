"""Keeps what looks like a secret out of manifests, messages and logs."""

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
# A login in a URL, a bearer token, or a key that is known by how it begins.
_SECRET_TEXT = re.compile(
    r"(?<=://)([^/\s]*:\S*|[^/\s]+)(?=@)|(?<=Bearer )\S+"
    r"|(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|sk-(proj-|ant-(api\d+-)?)?\w{20,}[\w-]*|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16})"
)
# A name that is given a value, as in `name=value` or `"name": value`.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)(=|["']\s*:\s*)(?=.)""")
_SECRET_URL_PARAMETER = re.compile(r"sig|key|.*signature", re.IGNORECASE)


def is_secret(name: str) -> bool:
    """Return whether a value with this name is likely to be a secret. The name may be a dotted path, or a flag."""
    camel_case_split = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    snake_case = re.sub(r"[^a-z0-9]+", "_", camel_case_split.lower()).strip("_")
    return _SECRET_NAME.search(snake_case) is not None or name.endswith((".token", "storage_options.key"))


def masked(text: str) -> str:
    """Return the text with its secrets masked.

    Nothing says where the value of a secret ends, so all the text after a secret's name is dropped.
    """
    text = _SECRET_TEXT.sub(MASK, text)
    for assignment in _ASSIGNMENT.finditer(text):
        name = assignment["name"]
        if is_secret(name) or ("://" in text and _SECRET_URL_PARAMETER.fullmatch(name)):
            return text[: assignment.end()] + MASK
    return text


def masked_command(words: Sequence[str]) -> list[str]:
    """Return a command line with its secrets masked, including a word that follows a flag such as `--password`."""
    masked_words = []
    previous = ""
    for word in words:
        follows_secret_flag = previous.startswith("-") and "=" not in previous and is_secret(previous)
        if follows_secret_flag and not word.startswith("--"):
            masked_words.append(MASK)
        else:
            masked_words.append(masked(word))
        previous = word
    return masked_words
