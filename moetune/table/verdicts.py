"""What a stored row's target says of it. A row with an unknown value gets no verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from moetune.errors import InputError
from moetune.ops import find_shape, get_op
from moetune.spec import Config, Device, Entry, Key, Shape, Toolchain
from moetune.table.vocabulary import is_engine_key, is_known, known_target
from moetune.targets import Target, get_target


def assumed_shape(key: Key) -> Shape:
    """The key's problem, with the op's usual top-k if the key has none."""
    op = get_op(key.op)
    return op.shape(key if key.top_k else key._replace(top_k=op.assumed_top_k(key.experts)))


def why_unusable(config: Config, device: Device, key: Key) -> str | None:
    """Why the device cannot run a config for this key. None also if nothing here can tell."""
    if is_engine_key(key) or not is_known(key):
        return None
    target = get_target(key.target)
    shape = runnable_shape(target, key)
    return shape if isinstance(shape, str) else target.why_illegal(config, device, shape)


def runnable_shape(target: Target, key: Key) -> Shape | str:
    """The key's problem, or why the target cannot run it. Its token count does not matter."""
    try:
        shape = assumed_shape(key)
        target.check_shape(shape)
    except InputError as error:
        return str(error)
    return shape


def why_stale(entry: Entry, toolchain: Toolchain | None = None) -> list[str]:
    """`Target.why_stale`, for a row of any target. One that is never used is never stale."""
    if not is_known(entry.key, entry.origin):
        return []
    return get_target(entry.key.target).why_stale(entry, toolchain)


def brief_config(key: Key, config: Config) -> Config:
    """The config without the fields that are at their defaults, so that older releases run it."""
    return _shortened(known_target(key.target), find_shape(key), config)


def brief_entry(entry: Entry) -> Entry:
    """The same row with `brief_config`s, or the row itself if it has those."""
    return next(brief_layer([entry]))


def brief_layer(rows: Sequence[Entry]) -> Iterator[Entry]:
    """`brief_entry` of each row of one layer, which is quicker than one by one."""
    shorten = partial(_shortened, known_target(rows[0].key.target), find_shape(rows[0].key))
    for row in rows:
        config, incumbent = shorten(row.config), row.incumbent and shorten(row.incumbent)
        is_brief = (config, incumbent) == (row.config, row.incumbent)
        yield row if is_brief else replace(row, config=config, incumbent=incumbent)


def _shortened(target: Target | None, shape: Shape | None, config: Config) -> Config:
    if target is None or shape is None or shape.op not in target.ops:
        return config
    try:
        return target.brief(shape, config) or config  # a table file takes no empty config
    except InputError:  # a malformed config is passed on as it came
        return config
