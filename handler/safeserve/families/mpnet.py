"""MPNet: RoBERTa without token types, and with a bias in its attention for the distance between two tokens."""

from safeserve.families.family import Config, Saved, Weights
from safeserve.families.roberta import Roberta

_MARGIN = 16  # head.h reads so far past a text's end


class Mpnet(Roberta):
    prefix = "mpnet."
    followed = "layer_norm_eps relative_attention_num_buckets"
    has_types = False
    query_key_value = ("attention.attn.q", "attention.attn.k", "attention.attn.v")
    attention_output, attention_norm = "attention.attn.o", "attention.LayerNorm"

    def __init__(self, config: Config, task: str | None, positions: int) -> None:
        super().__init__(config, task, positions)
        self.attention = self.attention._replace(bias="distances")

    @classmethod
    def first_position(cls, config: Config) -> int:
        return 2  # whatever its padding token is

    def weights(self, saved: Saved) -> Weights:
        yield from super().weights(saved)
        by_bucket = saved["encoder.relative_attention_bias.weight"]  # [buckets, heads]
        farthest = len(saved["embeddings.position_embeddings.weight"]) + _MARGIN
        yield "distances", by_bucket[distance_buckets(farthest)[::-1]].T.copy()


def distance_buckets(farthest: int) -> list[int]:
    """The bucket for a key at each distance from its query, from -farthest to farthest.

    Each direction has 16: one for each distance below 8, and then two for each doubling.
    """

    def bucket(distance: int) -> int:
        return distance if distance < 8 else min(15, 7 + (distance * distance // 64).bit_length())

    return [bucket(abs(distance)) + (16 if distance > 0 else 0) for distance in range(-farthest, farthest + 1)]
