"""RoBERTa, XLM-R and CamemBERT. Their positions start after the padding token's, which the batch sees to."""

from safeserve.families.bert import Bert
from safeserve.families.family import Config


class Roberta(Bert):
    prefix = "roberta."
    classifier_hidden, classifier_output = "classifier.dense", "classifier.out_proj"
    mask_hidden, mask_norm = "lm_head.dense", "lm_head.layer_norm"
    mask_output, mask_bias = "lm_head.decoder", "lm_head.bias"

    @classmethod
    def first_position(cls, config: Config) -> int:
        return config["pad_token_id"] + 1
