"""Spellings that the parsers of the engines' tuning scripts take, and ours would not."""

import re
from collections.abc import Collection, Sequence

TOKEN_FLAGS = ("--tokens", "--batch-size", "--batch-sizes")
# argparse takes any unambiguous start of one of these.
_SCRIPT_FLAGS = (
    "--batch-size",
    "--batch-sizes",
    "--disable-shared-experts-fusion",
    "--dtype",
    "--enable-expert-parallel",
    "--ep-size",
    "--model",
    "--model-prefix",
    "--per-channel-quant",
    "--save-dir",
    "--search-space-file",
    "--seed",
    "--tensor-parallel-size",
    "--tp-size",
    "--trust-remote-code",
    "--tune",
    "--use-deep-gemm",
)


def as_the_scripts_parse(words: Sequence[str], flags: Collection[str]) -> list[str]:
    """Reads `--tp_size 2`, `--trust-remote` and `--batch-size 1 2 4`, for a command's `flags`."""
    read: list[str] = []
    for index, word in enumerate(words):
        if word == "--":
            return [*read, *words[index:]]
        if len(read) > 1 and read[-2] in TOKEN_FLAGS and re.fullmatch(r"[0-9,]+", word):
            read[-1] += f",{word}"
        elif word.startswith("--"):
            flag, equals, value = word.partition("=")
            read.append(_whole_flag(flag, flags) + equals + value)
        else:
            read.append(word)
    return read


def _whole_flag(typed: str, flags: Collection[str]) -> str:
    flag = typed.replace("_", "-")
    if flag in flags:
        return flag
    longer = [whole for whole in _SCRIPT_FLAGS if whole.startswith(flag) and whole in flags]
    # Each script has only some of these flags, so `--batch` and `--mod` are unambiguous in one.
    is_clear = longer and all(whole.startswith(longer[0]) for whole in longer)
    return longer[0] if is_clear else typed
