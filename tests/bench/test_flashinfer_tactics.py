import random
from itertools import product

from moetune.bench.flashinfer_tactics import covering, fastest

TACTICS = list(product((64, 128), "abcde", "xyz"))


def test_the_search_finds_the_best_sum_of_the_two_gemms():
    draw = random.Random(0)
    for _ in range(20):
        us = {half: draw.random() for half in product((64, 128), "abcdexyz")}
        total = {(tile, up, down): us[tile, up] + us[tile, down] for tile, up, down in TACTICS}
        found = fastest(TACTICS, lambda some, total=total: [total[tactic] for tactic in some])
        assert found == min(total, key=total.get)


def test_a_few_tactics_cover_every_kernel():
    few = covering(TACTICS)
    assert len(few) == 10
    assert set(few) <= set(TACTICS)
    for part in (1, 2):
        assert {(one[0], one[part]) for one in few} == {(one[0], one[part]) for one in TACTICS}
