"""One random matrix as each tool stores it, beside the floats that it stands for.

None of this uses moetune. Integers are packed by vLLM's and compressed-tensors' own functions.
"""

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _scales(columns, usual_value, *size):
    """They differ sixteenfold, and keep the size of the matrix's input."""
    return (4 * torch.rand(size) - 2.5).exp2() / usual_value / columns**0.5


def _spread(scales, columns):
    return scales.float().repeat_interleave(columns // scales.shape[1], 1)


def dense(rows, columns, dtype):
    weight = (torch.randn(rows, columns) / columns**0.5).to(dtype)
    return {"weight": weight}, weight.float()


def fp8(rows, columns, dtype, per_channel):
    weight = torch.randn(rows, columns).to(torch.float8_e4m3fn)
    scale = _scales(columns, 1, *((rows, 1) if per_channel else (1,)))
    return {"weight": weight, "weight_scale": scale}, weight.float() * scale


def _int4(rows, columns, dtype, group, symmetric):
    codes = torch.randint(16, (rows, columns))
    scales = _scales(columns, 5, rows, columns // group).to(dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(4, 12, scales.shape)
    return codes, scales, zeros, (codes - _spread(zeros, columns)) * _spread(scales, columns)


def compressed_int4(rows, columns, dtype, group, symmetric=True):
    codes, scales, zeros, exact = _int4(rows, columns, dtype, group, symmetric)
    tensors = {"weight_packed": pack_to_int32((codes - 8).char(), 4), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = pack_to_int32((zeros - 8).char(), 4, packed_dim=0)
    return tensors, exact


def gptq(rows, columns, dtype, group):
    codes, scales, _, exact = _int4(rows, columns, dtype, group, True)
    return {"qweight": gptq_pack(codes.T, 4, columns, rows), "scales": scales.T}, exact


def awq(rows, columns, dtype, group):
    codes, scales, zeros, exact = _int4(rows, columns, dtype, group, False)
    qweight, qzeros = (awq_pack(one.T, 4, *one.T.shape) for one in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, exact


def _fp4(rows, columns):
    codes = torch.randint(16, (rows, columns))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), E2M1[codes]


def mxfp4(rows, columns, dtype, name="weight"):
    packed, values = _fp4(rows, columns)
    exponents = _scales(columns, 3, rows, columns // 32).log2().round()
    tensors = {name: packed, "weight_scale": (exponents + 127).byte()}
    return tensors, values * _spread(exponents.exp2(), columns)


def nvfp4(rows, columns, dtype, compressed):
    packed, values = _fp4(rows, columns)
    scales = _scales(1, 1, rows, columns // 16).to(torch.float8_e4m3fn)
    factor = _scales(columns, 3, 1)
    if compressed:
        tensors = {"weight_packed": packed, "weight_global_scale": 1 / factor}
    else:
        tensors = {"weight": packed, "weight_scale_2": factor}
    return tensors | {"weight_scale": scales}, values * _spread(scales, columns) * factor
