"""A gzip file joined from parts that were compressed one by one, so that a part can be reused.

Several gzip members in a row would be simpler, but HTTP clients read only the first.
"""

import gzip
import hashlib
import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moetune.files.text import MIB

_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # deflate, with no name and no date
_LAST_BLOCK = b"\x03\x00"  # an empty one
# CRC-32 is arithmetic on polynomials, whose lowest term is the highest bit.
_MODULUS, _ONE = 0xEDB88320, 1 << 31


class Part(NamedTuple):
    blocks: bytes  # whole deflate blocks that refer to nothing before them
    size: int
    crc: int
    shift: int  # what this many bytes multiply the CRC of the text before them by
    digest: bytes


def compress(text: str) -> Part:
    data = text.encode()
    deflater = zlib.compressobj(3, wbits=-zlib.MAX_WBITS)
    blocks = deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)
    crc = zlib.crc32(data)
    shift = zlib.crc32(data, _ONE) ^ crc
    return Part(blocks, len(data), crc, shift, hashlib.sha256(data).digest())


def join(parts: Sequence[Part]) -> bytes:
    crc = 0
    for part in parts:
        crc = _multiply(crc, part.shift) ^ part.crc
    trailer = struct.pack("<II", crc, sum(part.size for part in parts) % 2**32)
    return b"".join([_HEADER, *(part.blocks for part in parts), _LAST_BLOCK, trailer])


def decompress(compressed: bytes) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as file:
        while chunk := file.read(MIB):
            yield chunk


def _multiply(one: int, other: int) -> int:
    product = 0
    for bit in f"{one:032b}":
        if bit == "1":
            product ^= other
        other = (other >> 1) ^ _MODULUS if other & 1 else other >> 1
    return product
