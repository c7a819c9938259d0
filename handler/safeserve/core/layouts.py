"""How texts share a forward pass. The status shows the one in use as `layout`."""

# An encoder's, densest first: several texts in a row, one text in a padded row, or one text in a forward pass.
PACKED, PADDED, SINGLE = ENCODER_LAYOUTS = ("packed", "padded", "single")
LIBRARY = "library"  # The model's own library runs it.
# A generator's: all sequences share one KV cache, or each runs through transformers' generate().
POOLED, GENERATE = "pooled", "generate"
