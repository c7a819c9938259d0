"""Faults of a checkpoint, and of what it is fed."""

from safeserve.diagnostics.entry import LIKELY, Entry, Rank

_COPY_AGAIN = "Copy the model again. If it came from git, run: git lfs pull"
_ONE_TOKEN = (
    "max_length counts the prompt, and the prompt, with any padding, already fills it. "
    "So generate() makes one token, or raises."
)
_NEW_TOKENS = "Pass max_new_tokens instead of max_length, and do not pad prompts to a fixed length."

ENTRIES = (
    Entry(
        "lfs-pointer",
        (
            "HeaderTooLarge",
            "header too large",
            "invalid load key, 'v'",
            "KeyError: 118",
            "Unsupported operand 118",
            "git-lfs pointer",
            "without having git-lfs installed",
        ),
        "A weights file is probably a git-lfs pointer, not the weights.",
        _COPY_AGAIN,
        sure=LIKELY,
    ),
    Entry(
        "truncated-file",
        (
            "MetadataIncompleteBuffer",
            "incomplete metadata",
            "HeaderTooSmall",
            "header too small",
            "failed finding central directory",
            "pickle data was truncated",
            "is truncated: it has",
        ),
        "A weights file is cut short.",
        _COPY_AGAIN,
    ),
    Entry(
        "weights-only",
        ("Weights only load failed",),
        "torch 2.6 and later load only tensors by default, and this file holds other objects.",
        "Save a state_dict or safetensors. If you trust the file, pass weights_only=False.",
    ),
    Entry(
        "saved-while-compiled",
        ("Unexpected key*_orig_mod.", "not used*_orig_mod.", "_orig_mod.*UNEXPECTED"),
        "The model was saved while compiled, so its weights have the wrong names and are not loaded.",
        "Save model._orig_mod, or strip `_orig_mod.` from the keys.",
    ),
    Entry(
        "adapter-not-merged",
        ("Unexpected key*lora_", "not used*lora_", "not used*base_layer.", "lora_*UNEXPECTED"),
        "The checkpoint holds an unmerged adapter, so the layers that it wraps get random weights.",
        "Load it with PEFT, call merge_and_unload(), and save that.",
    ),
    Entry(
        "shape-mismatch",
        ("size mismatch for",),
        "The config does not describe these weights: often num_labels or the vocabulary differs.",
        "Load with the config that was saved with them.",
    ),
    Entry(
        "files-missing",
        (
            "does not appear to have a file named",
            "no file named pytorch_model.bin",
            "no file named model.safetensors",
            "Unrecognized model in",
            "has no config.json",
        ),
        "The folder lacks the model's files. The archive may hold them one folder down, or only an adapter.",
        "Pack the folder's contents: tar czf model.tar.gz -C my-model . Merge an adapter first.",
    ),
    Entry(
        "tokenizer-missing",
        ("Can't load tokenizer for", "has no tokenizer"),
        "The folder has no tokenizer.",
        "Save it there with tokenizer.save_pretrained(folder).",
    ),
    Entry(
        "tokenizer-too-large",
        ("tokens, and the model's embedding has",),
        "The tokenizer belongs to another model.",
        "Save the tokenizer that the model was trained with into its folder.",
    ),
    Entry(
        "path-taken-for-hub-id",
        ("Repo id must be in the form", "is not a local folder and is not a valid model"),
        "The model's path does not exist, so it was taken for a Hub id.",
        "Load from the model_dir that the host passes.",
        sure=LIKELY,
    ),
    Entry(
        "hub-unreachable",
        ("couldn't connect to 'https://huggingface.co", "LocalEntryNotFoundError"),
        "Something is fetched from the Hub, which cannot be reached.",
        "Put the model and its tokenizer into the archive.",
    ),
    Entry(
        "hub-gated",
        ("GatedRepoError", "Cannot access gated repo"),
        "The model is gated.",
        "Accept its terms on the Hub, and set HF_TOKEN.",
    ),
    Entry(
        "remote-code",
        ("trust_remote_code=True",),
        "The model needs its own code to be run.",
        "Read that code before allowing it. safeserve runs it only with trust_remote_code.",
        Rank.SYMPTOM,
        LIKELY,
    ),
    Entry(
        "head-not-fitted",
        ("NotFittedError",),
        "The SetFit head was never trained, or model_head.pkl was missing.",
        "Ship the model_head.pkl of the trained model.",
    ),
    Entry(
        "text-too-long",
        (
            "must match the size of tensor b (*) at non-singleton dimension 1",
            "must match the existing size (*) at non-singleton dimension 1",
        ),
        "An input was probably longer than the model's positions.",
        "Tokenize with truncation=True. RoBERTa takes two tokens fewer than its config says.",
        sure=LIKELY,
    ),
    Entry(
        "index-out-of-range-on-cpu",
        ("index out of range in self", "index out of bounds: 0 <="),
        "A token id was beyond the embedding, or an input and its new tokens were longer than the model's positions.",
        "Check that the tokenizer belongs to the model, and bound the length. `safeserve check MODEL` does both.",
    ),
    Entry(
        "no-pad-token",
        ("tokenizer does not have a padding token", "if no padding token is defined"),
        "A batch needs a pad token, and the tokenizer has none.",
        "Set tokenizer.pad_token = tokenizer.eos_token, and the config's pad_token_id.",
    ),
    Entry(
        "zero-temperature",
        ("`temperature`*strictly positive",),
        "Sampling was asked for at temperature 0.",
        "Pass do_sample=False instead.",
    ),
    Entry(
        "not-a-text",
        ("TextEncodeInput must be", "text input must*of type `str`"),
        "The tokenizer got null, a number or half an emoji.",
        "Check each input before tokenizing.",
    ),
    Entry("max-length-refused", ("ValueError: Input length of",), _ONE_TOKEN, _NEW_TOKENS),
    Entry("max-length", ("Input length of * but *max_length* is set to",), _ONE_TOKEN, _NEW_TOKENS, Rank.SILENT),
    Entry(
        "random-head",
        (
            "newly initialized*classifier.",
            "newly initialized*score.",
            "classifier.weight*MISSING",
            "initialising classification head with random",
        ),
        "The checkpoint has no trained head, so the labels are random.",
        "Serve the fine-tuned model, not its base.",
        Rank.SILENT,
    ),
    Entry(
        "right-padding",
        ("right-padding was detected",),
        "Prompts are padded on the right, which corrupts the shorter ones' text.",
        "Set padding_side='left', and pass the attention mask.",
        Rank.SILENT,
    ),
    Entry(
        "sklearn-version",
        ("Trying to unpickle estimator",),
        "A head was saved by another scikit-learn. That is only a warning.",
        "Compare a few predictions with those from training.",
        Rank.HARMLESS,
    ),
)
