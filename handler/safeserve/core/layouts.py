"""How texts share a forward pass. The status shows the one in use as `layout`."""

# An encoder's: texts end to end, as in the mode native; one text in each padded row; or one in a forward pass.
PACKED, PADDED, SINGLE = "packed", "padded", "single"
LIBRARY = "library"  # The model's own library runs it.
# A generator's: all sequences share one KV cache, or each runs through transformers' generate().
POOLED, GENERATE = "pooled", "generate"
