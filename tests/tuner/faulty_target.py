"""A real GPU target. Faults 0, 1 and 5 are harmless; 2 strays, 3 hangs and 4 writes nothing."""

import torch
import triton
import triton.language as tl

from moetune.ops import reference

_answers = {}


@triton.jit
def _copy(source, out, flag, FAULT: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    if FAULT == 2:
        tl.store(out + index + 2**44, 0.0)
    if FAULT == 3:
        while tl.load(flag, volatile=True) == 0:
            tl.debug_barrier()
    if FAULT != 4:
        tl.store(out + index, tl.load(source + index))


def bind(shape, x, config):
    if id(x) not in _answers:
        answer = reference.fused_experts(x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids)
        _answers[id(x)] = answer.to(x.hidden.dtype), x.topk_ids.new_zeros(1)
    answer, flag = _answers[id(x)]

    def call():
        out = torch.empty_like(answer)
        _copy[(1,)](answer, out, flag, config["fault"], answer.numel())
        # Long enough to time. Many tiny copies would not do: graphs of the same copies differ by
        # up to 6%, which whole layers do not.
        torch.cuda._sleep(50_000)
        return out

    return call
