"""What a layer holds in the L2 cache while its weights stream through. On Hopper only."""

from typing import NamedTuple

from torch import Tensor

from moetune.kernels import checks
from moetune.kernels.jit.cache import LINE_BYTES, unpin
from moetune.kernels.launcher import launch
from moetune.kernels.triton_api import INTERPRETED
from moetune.spec import Device

_SET_ASIDE = 3 / 16  # the share of the cache that the driver gives to held lines, by default
_ROUND_SHARE = 0.75  # of that room; with more, the first rows are pushed out before their use
_PASS_GAIN = 4  # a further pass pays if it keeps this many bytes cached for each byte re-read


class Pinned(NamedTuple):
    """The first cache lines of a tensor, held from the scheduler to the combine."""

    tensor: Tensor | None
    lines: int


NOTHING = Pinned(None, 0)


def _room_bytes(device: Device) -> int:
    return int(_SET_ASIDE * device.l2_bytes) if device.capability == 90 and not INTERPRETED else 0


def pinned_tokens(hidden: Tensor, wanted: bool, device: Device) -> Pinned:
    """The lines to hold. If none are wanted the tensor is still named, which saves a compile."""
    if not (room := _room_bytes(device)):
        return NOTHING
    wanted &= hidden.is_contiguous()
    return Pinned(hidden, wanted * min(hidden.nbytes, room) // LINE_BYTES.value)


def first_kept_row(results: Tensor, device: Device) -> int | None:
    """From which row on results that are stored evict-last should still be in the cache.

    None if they are not to be kept: a row must be whole lines, to be discarded after its reading.
    """
    row_bytes = results.shape[1] * results.element_size()
    if not (room := _room_bytes(device)) or (row_bytes | results.data_ptr()) % LINE_BYTES.value:
        return None
    return max(len(results) - room // row_bytes, 0)


def rows_in_flight(tensors: list[Tensor], device: Device) -> int:
    """How many rows of all these tensors a kernel can hold until it reads them back."""
    row_bytes = sum(tensor.shape[1] * tensor.element_size() for tensor in tensors)
    return int(_ROUND_SHARE * _room_bytes(device)) // row_bytes


def scatter_passes(out: Tensor, rows: Tensor, device: Device) -> int:
    """In how many passes over its columns a GEMM should add into `out`; 0 if none can be held.

    A pass's columns stay in the cache, but each pass reads all the GEMM's `rows` again.
    """
    if not (room := _room_bytes(device)):
        return 0
    worthwhile = out.nbytes / len(out) / (_PASS_GAIN * rows.nbytes / len(rows))
    return max(round(min(out.nbytes / room, worthwhile)), 1)


def release(tensor: Tensor, device: Device) -> None:
    """Let go of whichever lines of a contiguous tensor are held."""
    lines = tensor.nbytes // LINE_BYTES.value
    launch(unpin, 4 * device.sm_count, tensor, lines, **checks.dependent_launch(device))
