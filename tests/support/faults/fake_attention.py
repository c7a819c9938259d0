"""torch's two CUDA kernels for attention by offsets, on the CPU.

They are registered as the real operators, so torch checks each call against its own schema. The assertions are what
the CUDA code requires.
"""

import functools
import itertools

import torch


def _attend(query, key, value, query_offsets, key_offsets, most_queries, most_keys, causal):
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert query_offsets.is_contiguous() and key_offsets.is_contiguous()
    for each in (query, key, value):
        assert each.ndim == 3 and each.stride(2) == 1 and each.stride(0) % 8 == each.stride(1) % 8 == 0
    output = torch.full_like(query, torch.nan, memory_format=torch.contiguous_format)  # where the kernel writes nothing
    groups = query.shape[1] // key.shape[1]
    spans = (itertools.pairwise(each.tolist()) for each in (query_offsets, key_offsets))
    for (start, end), (first, last) in zip(*spans, strict=True):
        assert 0 <= end - start <= most_queries and 0 <= last - first <= most_keys and last <= len(key)
        if end > start:
            keys, values = (each[first:last].repeat_interleave(groups, 1) for each in (key, value))
            parts = (each.transpose(0, 1).float() for each in (query[start:end], keys, values))
            allowed = torch.ones(end - start, last - first, dtype=torch.bool).tril(last - first - (end - start))
            attended = torch.nn.functional.scaled_dot_product_attention(*parts, allowed if causal else None)
            output[start:end] = attended.transpose(0, 1)
    return output


def _flash(given):
    assert given["query"].dtype in (torch.float16, torch.bfloat16)
    names = ("query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k", "is_causal")
    return _attend(*(given[name] for name in names))


def _efficient(given):
    assert given["bias"] is None and given["custom_mask_type"] in (0, 2)  # none, or causal from the last key
    assert given["query"].shape[2] == given["key"].shape[2]
    [query], [key], [value] = given["query"], given["key"], given["value"]
    lengths = given["cu_seqlens_q"], given["cu_seqlens_k"], given["max_seqlen_q"], given.get("max_seqlen_k", len(key))
    return _attend(query, key, value, *lengths, given["custom_mask_type"] == 2)[None]


def _operator(kernel, schema, *arguments):
    given = dict(zip((each.name for each in schema.arguments), arguments, strict=False))
    assert given["dropout_p"] == 0
    with torch._C.DisableTorchFunction():
        output = kernel(given)
    return output, *(torch.empty(0) if str(each.type) == "Tensor" else 0 for each in schema.returns[1:])


@functools.cache  # The library has to stay alive.
def register():
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in (("_flash_attention_forward", _flash), ("_efficient_attention_forward", _efficient)):
        library.impl(name, functools.partial(_operator, kernel, getattr(torch.ops.aten, name).default._schema), "CPU")
    return library
