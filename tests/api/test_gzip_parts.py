import gzip
import random
import zlib

import pytest

from moetune.api.gzip_parts import compress, join


@pytest.mark.parametrize("count", [0, 1, 40])
def test_joined_parts_are_one_gzip_member(count):
    draw = random.Random(count)
    sizes = draw.choices([0, 1, 100, 70_000], k=count)
    texts = ["".join(draw.choices("abé\n", k=size)) for size in sizes]
    joined = join([compress(text) for text in texts])
    first_member = zlib.decompress(joined, wbits=16 + zlib.MAX_WBITS)
    assert first_member == gzip.decompress(joined) == "".join(texts).encode()
