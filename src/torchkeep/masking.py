"""Keeps what looks like a secret out of manifests, messages and logs.

A secret is known by its shape, such as a login in a URL, or by the name that it is given. A model's labels, vocabulary
and templates may hold any word, so no word in them counts as a name. Every pattern here takes linear time.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

MASK = "***"

_SERVICES = (
    "wandb|neptune|comet|mlflow|clearml|kaggle|openai|anthropic|gemini|aws|azure|hf|hub|huggingface|github|gitlab"
    "|databricks|slack|discord|telegram|credentials?"
)
_SECRET_NAME = re.compile(
    r"(^|_)((pg)?passwords?|passwd|passphrase|pwd|secrets?|credentials?|authorization|connection_string|webhooks?(_url)?"
    r"|(db|smtp|mail|proxy|auth|user)_pass|(basic|http|proxy)_auth"
    rf"|(api|access|secret|private|account|auth|license|encryption|signing|{_SERVICES})_?keys?(_id)?"
    rf"|(api|access|o?auth|read|write|vault|bearer|session|refresh|sas|bot|{_SERVICES})_?tokens?)"
    r"(_(prod|production|dev|staging|test|\d+))?$|^token$"
)
_LONGEST_NAME = 100
# Labels for the beginning, inside or end of a span, such as "B-PASSWORD".
_SPAN_LABEL = re.compile(r"[BIESLU]-[\w.-]+")
# The names under which a config keeps a model's words.
_WORDS_NAME = re.compile(
    r"(^|_)(labels?|classes|categories|entities|vocab|vocabulary|merges|stoi|itos|columns|target_modules|prompts?"
    r"|(chat|prompt|response|instruction|label|text)_templates?"
    r"|(label|class|tag|entity|column)_(names|list|map|mapping|types|weights)|(added|special)_tokens(_decoder|_map)?"
    r"|[a-z]+(2|_to_)(ids?|idx|index)|(ids?|idx|index)(2|_to_)[a-z]+)$"
)
_MAP_NAME = re.compile(r"2|_to_|map|stoi|itos")
_COMMAND_NAME = re.compile(r"(^|_)(opts|overrides|args|argv|cmd|cmdline|command|command_line)$")
# A piece of a vocabulary: "<img>", "[CLS]", punctuation, or a word with a mark for the space before it.
_VOCABULARY_TOKEN = re.compile(r"<.*>|\[.*\]|\W*|[▁Ġ].*|##.*", re.DOTALL)
_SMALLEST_SECRET_NUMBER = 100
_LARGEST_TOKEN_ID = 1_000_000
_SHORTEST_TABLE = 10

# A bearer token (and not a name such as "Bearer Bond"), the end of a webhook's URL,
# or a key that is known by how it begins.
_SECRET_TEXT = re.compile(
    r"(?<=Bearer )(?![A-Z][a-z]+\b)\S+"
    r"|((?<=hooks\.slack\.com/)|(?<=/api/webhooks/)|(?<=\.webhook\.office\.com/)|(?<=api\.telegram\.org/bot))\S+"
    r"|(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|sk-(proj-|ant-(api\d+-)?)?\w{20,}[\w-]*|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35})"
)
_AUTHORITY = re.compile(r"(?<=://)[^/]*")
# A name that is given a value, as in `name=value`, `"name": value` or `name: value`.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)( ?= ?|["']\s*:\s*|(?P<bare_colon>: ))(?=.)""")
_SECRET_URL_PARAMETER = re.compile(r"sig|key|.*signature", re.IGNORECASE)
_NAME = re.compile(r"\+*[\w.-]+")
_NAME_AND_SPACE = re.compile(r"(?<![\w./-])(?P<name>wandb login|[\w.-]+)(\s|\\\n)+(?=\S)")
_SHELL_WORD = re.compile(r""""[^"]*"?|'[^']*'?|\S+""")


def masked(text: str, *, is_command: bool = False) -> str:
    """Return the text with its secrets masked. In a command, any word may be the name of the next."""
    return _masked_assignments(_masked_arguments(_masked_shapes(text), is_command))


def masked_command(words: Sequence[str]) -> list[str]:
    """Return a command line with its secrets masked, including a word that follows a name such as `--password`."""
    return _masked_list(list(words), "command", is_secret=False)


def masked_config(value: Any, name: str = "", *, is_secret: bool = False) -> Any:
    """Return a tree of dicts, lists, numbers and text with its secrets masked.

    Args:
        name: The end of the dotted path to the value.
        is_secret: Whether the value lies in something, such as "credentials", that holds only secrets.
    """
    if not is_secret and _holds_words(name):
        return _masked_words(value, name)
    if isinstance(value, dict):
        # Much that is called just "token" is about text, so that name says nothing about what lies inside.
        return _masked_dict(value, name, is_secret or (_is_secret_name(name) and not _is_just_token(name)))
    if isinstance(value, list):
        return _masked_list(value, name, is_secret or _is_secret_name(name))
    if (is_secret or _is_secret_name(name)) and _could_be_a_secret(value, name):
        return MASK
    if isinstance(value, str):
        return masked(value, is_command=_holds_a_command(name))
    return value


def masked_paths(value: Any, path: str = "") -> Iterator[str]:
    """Yield the dotted path of each value that was masked in a stored config."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from masked_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield from masked_paths(item, f"{path}.{number}")
    elif isinstance(value, str) and MASK in value:
        # A label or a template may have stars of its own, so they count only where masking would have put them.
        parent, _, name = path.rpartition(".")
        has_secret_name = _is_secret_name(path) or _is_secret_name(parent) or _SPAN_LABEL.fullmatch(name)
        if (value == MASK and has_secret_name) or masked(value.replace(MASK, "secret")) == value:
            yield path.removeprefix(".")


def _holds_words(name: str) -> bool:
    """Return whether a config keeps labels, a vocabulary or a template under this name."""
    return _WORDS_NAME.search(_snake_case(name)) is not None


def _holds_a_command(name: str) -> bool:
    return _COMMAND_NAME.search(_snake_case(name)) is not None


def _is_secret_name(name: str) -> bool:
    """Return whether a value with this name is likely to be a secret. The name may be a dotted path, or a flag."""
    last = name[-_LONGEST_NAME:].rpartition(".")[2]
    if _SPAN_LABEL.fullmatch(last):
        return False
    if last.lower() in ("token", "pass", "auth") or name.endswith("storage_options.key"):
        return True
    return _SECRET_NAME.search(_snake_case(name)) is not None


def _is_just_token(name: str) -> bool:
    return name.rpartition(".")[2].lower() in ("token", "auth")


def _snake_case(name: str) -> str:
    camel_case_split = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[-_LONGEST_NAME:])
    return re.sub(r"[^a-z0-9]+", "_", camel_case_split.lower()).strip("_")


def _could_be_a_secret(value: Any, name: str) -> bool:
    """A switch such as `use_auth_token=True`, a small number, or a token's text or id gives nothing away."""
    is_token = name.lower().endswith(("token", "tokens"))
    if isinstance(value, str):
        return bool(value) and not (is_token and _VOCABULARY_TOKEN.fullmatch(value))
    if not isinstance(value, int) or (is_token and value <= _LARGEST_TOKEN_ID):
        return False
    return value >= _SMALLEST_SECRET_NUMBER


def _masked_dict(items: dict[Any, Any], name: str, is_secret: bool) -> dict[Any, Any]:
    is_table_of_ids = len(items) >= _SHORTEST_TABLE and all(type(item) is int for item in items.values())
    if is_table_of_ids and not is_secret:
        return {_masked_key(key): item for key, item in items.items()}
    # Kubernetes and others write a variable as {"name": "API_KEY", "value": ...}.
    variables = [item for key, item in items.items() if key in ("name", "Name", "key", "Key") and isinstance(item, str)]
    result = {}
    for key, item in items.items():
        item_name = f"{name[-_LONGEST_NAME:]}.{key}"
        if variables and key in ("value", "Value") and _is_secret_name(variables[0]):
            item_name = variables[0]
        result[_masked_key(key)] = masked_config(item, item_name, is_secret=is_secret)
    return result


def _masked_list(items: list[Any], name: str, is_secret: bool) -> list[Any]:
    """Mask each item, and take an item for a value if the one before it is a secret's name."""
    is_command = _holds_a_command(name)
    result: list[Any] = []
    previous: Any = None
    follows_name = False
    for item in items:
        if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and not is_secret:
            result.append(_masked_list(item, "args", is_secret=False))  # a name and its value, such as a header
        elif is_secret or not isinstance(item, str | int):
            result.append(masked_config(item, name, is_secret=is_secret))
        elif follows_name and not str(item).startswith("--"):
            result.append(MASK)
            if previous.startswith("-") and previous.endswith("s"):  # a flag such as --api-keys takes several
                continue
        elif isinstance(item, str):
            result.append(masked(item, is_command=is_command))
        else:
            result.append(item)
        is_login = (previous, item) == ("wandb", "login")
        follows_name = is_login or (isinstance(item, str) and _names_the_next_word(item, is_command))
        previous = item
    return result


def _names_the_next_word(word: str, is_command: bool) -> bool:
    """Outside a command, a word such as "password" may be a label or prose, so it takes a flag or a dotted path."""
    if not _NAME.fullmatch(word) or word.endswith("."):
        return False
    is_setting = word.startswith("-") or ("." in word and not _is_just_token(word))
    return (is_command or is_setting) and _is_secret_name(word)


def _masked_words(value: Any, name: str) -> Any:
    """Mask labels, a vocabulary or a template. Its numbers stay, and only its shape can give a text away."""
    if isinstance(value, list):
        return [_masked_words(item, name) for item in value]
    if isinstance(value, str):
        return _masked_shapes(value)
    if not isinstance(value, dict):
        return value
    is_map = _MAP_NAME.search(name.rpartition(".")[2].lower()) is not None
    result = {}
    for key, item in value.items():
        # A group of settings may be called "vocab" or "modules" too, and have a secret among them.
        is_named_secret = _is_secret_name(str(key)) and not _is_just_token(str(key)) and not isinstance(item, int)
        if not is_map and (is_named_secret or isinstance(item, dict)):
            item = masked_config(item, str(key))
        else:
            item = _masked_words(item, name)
        result[_masked_key(key)] = item
    return result


def _masked_key(key: Any) -> Any:
    if isinstance(key, str):
        return _masked_shapes(key)
    return key


def _masked_shapes(text: str) -> str:
    if "://" in text:
        text = re.sub(r"\S+", lambda word: _masked_login(word[0]), text)
    return _SECRET_TEXT.sub(MASK, text)


def _masked_login(word: str) -> str:
    """Mask the `user:password` or `user` of a URL. A password may hold "/" and "@"."""
    last_at = word.rfind("@")
    for authority in _AUTHORITY.finditer(word, 0, last_at + 1):
        if ":" in authority[0]:
            return word[: authority.start()] + MASK + word[last_at:]
    return _AUTHORITY.sub(lambda authority: re.sub(r"\A.+@", f"{MASK}@", authority[0]), word)


def _masked_arguments(text: str, is_command: bool) -> str:
    """Mask each word that follows a secret's name and a space, as in `--api-key abc`."""
    pieces, done = [], 0
    for match in _NAME_AND_SPACE.finditer(text):
        names_a_secret = match["name"] == "wandb login" or _names_the_next_word(match["name"], is_command)
        if not names_a_secret or match.start() < done or text.startswith(("--", "="), match.end()):
            continue
        value = _SHELL_WORD.match(text, match.end())
        assert value is not None
        pieces += [text[done : value.start()], MASK]
        done = value.end()
    return "".join([*pieces, text[done:]])


def _masked_assignments(text: str) -> str:
    """Nothing says where the value of a secret ends, so all the text after a secret's name is dropped."""
    has_url = "://" in text
    for assignment in _ASSIGNMENT.finditer(text):
        name = assignment["name"]
        # Prose has colons too, as in "no credentials: log in".
        if assignment["bare_colon"] and name.isalpha() and name.lower() not in ("authorization", "password"):
            continue
        is_url_parameter = has_url and text.startswith("=", assignment.end("name"))
        if _is_secret_name(name) or (is_url_parameter and _SECRET_URL_PARAMETER.fullmatch(name)):
            return text[: assignment.end()] + MASK
    return text
