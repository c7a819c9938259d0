"""`rivals.py NAME MODEL THREADS HOME`: one way of running a model, in a process of its own, which times itself.

A JSON line comes in for each call, and one goes out. Tokenizing and pooling count. Most of these run in .venv-peers.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[..., Any]


def _tokenizer(model: Path) -> Any:
    import tokenizers

    tokenizer, stated = (
        tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")),
        model / "sentence_bert_config.json",
    )
    tokenizer.no_padding()
    tokenizer.enable_truncation(json.loads(stated.read_text()).get("max_seq_length", 256) if stated.exists() else 512)
    return tokenizer


def _sorted_batches(model: Path, forward: Callable[[dict[str, Any]], Any]) -> Run:
    """Texts of like length share a batch, which ends where a quarter of a row would be padding."""
    tokenizer = _tokenizer(model)

    def run(texts: list[str], batch: int) -> Any:
        rows = [each.ids for each in tokenizer.encode_batch(texts)]
        order, found = sorted(range(len(rows)), key=lambda place: -len(rows[place])), {}
        while order:
            width = len(rows[order[0]])
            taken = [place for place in order[:batch] if 4 * len(rows[place]) >= 3 * width]
            order, ids = order[len(taken) :], np.zeros((len(taken), width), dtype=np.int64)
            mask = np.zeros_like(ids)
            for row, place in enumerate(taken):
                ids[row, : len(rows[place])], mask[row, : len(rows[place])] = rows[place], 1
            states = forward({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
            found.update((place, states[row, : len(rows[place])].mean(0)) for row, place in enumerate(taken))
        return [found[place] for place in range(len(rows))]

    return run


def _onnx(model: Path, home: Path) -> Path:
    import torch
    import transformers

    if not (path := home / "model.onnx").exists():
        body = transformers.AutoModel.from_pretrained(model, attn_implementation="eager", add_pooling_layer=False)
        names, ones = ["input_ids", "attention_mask", "token_type_ids"], torch.ones(2, 8, dtype=torch.long)
        axes = {name: {0: "batch_size", 1: "sequence_length"} for name in [*names, "last_hidden_state"]}
        options = {"input_names": names, "output_names": ["last_hidden_state"], "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(body.eval(), (ones, ones, ones), path, opset_version=17, **options)
    return path


def onnxruntime(model: Path, threads: int, home: Path, variant: str) -> Run:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    path = _onnx(model, home)
    if variant != "plain":
        if not (path := home / "fused.onnx").exists():
            optimize_model(str(home / "model.onnx"), "bert", opt_level=0).save_model_to_file(str(path))
        if variant == "int8":
            options = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
            quantize_dynamic(path, path := home / "int8.onnx", **options)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(path, options)
    return _sorted_batches(model, lambda inputs: session.run(None, inputs)[0])


def openvino(model: Path, threads: int, home: Path, _: str) -> Run:
    """It lowers the precision by itself where the CPU has bfloat16."""
    import openvino

    options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(_onnx(model, home), "CPU", options).create_infer_request()
    return _sorted_batches(model, lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0])


def sentence_transformers(model: Path, threads: int, home: Path, precision: str) -> Run:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    encode = SentenceTransformer(str(model), device="cpu").to(getattr(torch, precision)).encode
    return lambda texts, batch: encode(texts, batch_size=batch)


def safeserve(model: Path, threads: int, home: Path, precision: str) -> Run:
    """The engine that a server would settle on, without the processes around it."""
    from safeserve.cli.check import climb
    from safeserve.core import jobs, options, settings, task_names
    from safeserve.engine import startup
    from safeserve.ipc import messages

    chosen = settings.Settings(threads=threads, precision=precision, task=task_names.EMBEDDING)
    served = messages.ModelSpec(model, chosen)
    status, report = climb(served)
    mode = status["mode"]
    scheduler = startup.start(served, messages.Plan(mode, report, report.cache_folders[0]), lambda: None)[0]

    def run(texts: list[str], batch: int) -> Any:
        scheduler.add({0: jobs.Job(texts, [options.EmbedOptions(pooled=True)] * len(texts))})
        while not (done := scheduler.step().outcomes):
            pass
        return [each.vector for each in done[0].predictions]

    run.__doc__ = f"{report.info.precision}, {mode}"
    return run


def generate(model: Path, threads: int, home: Path, _: str) -> Run:
    import torch
    import transformers

    torch.set_num_threads(threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    writer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    @torch.inference_mode()
    def run(texts: list[str], tokens: int) -> Any:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return writer.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens)[:, -tokens:]

    return run


def ctranslate2(model: Path, threads: int, home: Path, variant: str) -> Run:
    if variant == "packed MKL":  # On a CPU that is not Intel's, it would choose oneDNN.
        os.environ |= dict.fromkeys(("CT2_USE_MKL", "CT2_PACKED_GEMM", "CT2_USE_EXPERIMENTAL_PACKED_GEMM"), "1")
    import ctranslate2
    import transformers

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_model(self, model_class: Any, path: str, **_: Any) -> Any:  # Its options are for a newer transformers.
            return model_class.from_pretrained(path)

    if not (path := home / "ct2").exists():
        Converter(str(model)).convert(str(path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    writer = ctranslate2.Generator(str(path), compute_type="float32", intra_threads=threads)

    def run(texts: list[str], tokens: int) -> Any:
        prompts = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
        found = writer.generate_batch(prompts, max_length=tokens, min_length=tokens, include_prompt_in_result=False)
        return [each.sequences_ids[0] for each in found]

    return run


def main() -> None:
    (name, _, variant), model, threads, home = sys.argv[1].partition(":"), *sys.argv[2:]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.
    run = globals()[name](Path(model), int(threads), Path(home), variant)
    print(json.dumps(run.__doc__), file=replies, flush=True)
    for line in sys.stdin:
        arguments, started = json.loads(line), time.perf_counter()
        found = run(*arguments)
        seconds = time.perf_counter() - started
        print(json.dumps([seconds, np.asarray(found).tolist()]), file=replies, flush=True)


if __name__ == "__main__":
    main()
