"""The limits on sizes and names, and the checks that hold them."""

from collections.abc import Collection

from moetune.errors import InputError

MAX_EXPERTS = 4096
MAX_WIDTH = 2**20
MAX_TOKENS = 2**24
MAX_NAME_LENGTH = 200

NO_BREAK_SPACE = "\u00a0"  # in names that were copied from a web page


def check_name(name: str, value: object) -> None:
    """Refuse text that cannot serve as a label: too long, or with control characters."""
    short = isinstance(value, str) and len(value) <= MAX_NAME_LENGTH
    if not (short and str(value).replace(NO_BREAK_SPACE, " ").isprintable()):
        raise InputError(
            f"{name} must be printable text of at most {MAX_NAME_LENGTH} characters, "
            f"not {value!r:.80}"
        )


def check_size(name: str, value: object, limit: int) -> None:
    """Refuse anything but a whole number from 1 to `limit`."""
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= limit:
        raise InputError(f"{name} must be a whole number from 1 to {limit:,}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse anything that is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_top_k(top_k: int | None, experts: int | None) -> None:
    """Refuse a top-k above the expert count, where both are known."""
    if top_k and experts and top_k > experts:
        raise InputError(f"top-k ({top_k}) is above the expert count ({experts})")
