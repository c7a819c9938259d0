"""`rivals.py NAME MODEL THREADS HOME`: one way of running a model, in a process of its own, which times itself.

A JSON line comes in for each call, and one goes out. Tokenizing and pooling count. Most of these run in .venv-peers.
"""

import base64
import json
import os
import subprocess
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


def _body(model: Path, attention: str | None) -> tuple[Any, list[str]]:
    """transformers' model without its pooler, and the names of its inputs."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    config.reference_compile = False  # ModernBERT would compile parts of itself, which no exporter can trace.
    body = transformers.AutoModel.from_pretrained(model, config=config, attn_implementation=attention).eval()
    body.pooler = None
    return body, ["input_ids", "attention_mask", *(["token_type_ids"] if getattr(config, "type_vocab_size", 0) else [])]


def _onnx(model: Path, home: Path) -> Path:
    import torch

    if not (path := home / "model.onnx").exists():
        body, names = _body(model, "eager")
        ones = torch.ones(2, 8, dtype=torch.long)
        axes = {name: {0: "batch_size", 1: "sequence_length"} for name in [*names, "last_hidden_state"]}
        options = {"input_names": names, "output_names": ["last_hidden_state"], "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(body, (ones,) * len(names), path, opset_version=17, **options)
    return path


def onnxruntime(model: Path, threads: int, home: Path, variant: str) -> Run:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    path = _onnx(model, home)
    if variant != "plain":
        if not (path := home / "fused.onnx").exists():
            fusions = FusionOptions("bert")
            fusions.enable_shape_inference = "deberta" not in model.name  # There it never ends.
            fused = optimize_model(str(home / "model.onnx"), "bert", opt_level=0, optimization_options=fusions)
            fused.save_model_to_file(str(path))
        if variant == "int8":
            options = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
            quantize_dynamic(path, path := home / "int8.onnx", **options)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return _sorted_batches(model, lambda inputs: session.run(None, {name: inputs[name] for name in names})[0])


def openvino(model: Path, threads: int, home: Path, variant: str) -> Run:
    """It lowers the precision by itself where the CPU has bfloat16. int8 is calibrated on the benchmark's own texts."""
    import openvino

    if variant.startswith("from torch"):  # This keeps attention as one operation.
        import torch

        body, names = _body(model, None)
        body.config.return_dict, ones = False, torch.ones(2, 8, dtype=torch.long)
        shapes = [(name, [-1, -1]) for name in names]
        network = openvino.convert_model(body, example_input=dict.fromkeys(names, ones), input=shapes)
    else:
        network = openvino.Core().read_model(_onnx(model, home))
        names = [each.any_name for each in network.inputs]
    if variant == "int8":
        import nncf

        samples: list[dict[str, Any]] = []
        note = _sorted_batches(model, lambda inputs: samples.append(inputs) or inputs["input_ids"])
        note(json.loads((home / "calibration.json").read_text()), 1)
        data = nncf.Dataset([{name: each[name] for name in names} for each in samples])
        network = nncf.quantize(network, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples))
    options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    options |= {"INFERENCE_PRECISION_HINT": "f32"} if variant.endswith("float32") else {}
    infer = openvino.Core().compile_model(network, "CPU", options).create_infer_request().infer
    sharing = {"share_inputs": True, "share_outputs": True}
    return _sorted_batches(model, lambda inputs: infer([inputs[name] for name in names], **sharing)[0])


def llama_cpp(model: Path, threads: int, home: Path, _: str) -> Run:
    """Its server, in Q8_0, over a Unix socket. So this one's time includes HTTP."""
    import httpx

    tools, weights, socket = Path(sys.prefix, "llama"), home / "model.gguf", home / "llama.sock"
    convert = [sys.executable, tools / "convert_hf_to_gguf.py", model, "--outtype", "q8_0", "--outfile", weights]
    subprocess.run(convert, check=True)
    options = f"--embedding --pooling mean --threads {threads} --parallel 32 --kv-unified -c 2048 -b 2048 -ub 512"
    # It ends with this process, which the benchmark kills.
    command = ["setpriv", "--pdeathsig", "KILL", tools / "build/bin/llama-server", "-m", weights, "--host", socket]
    subprocess.Popen([*command, *options.split(), "--log-disable"], stdin=subprocess.DEVNULL)
    client = httpx.Client(
        transport=httpx.HTTPTransport(uds=str(socket), retries=8), base_url="http://llama", timeout=600
    )
    while client.get("/health").is_error:
        time.sleep(0.1)
    tokenizer = _tokenizer(model)  # since the server refuses a long text, and does not cut it

    def run(texts: list[str], batch: int) -> Any:
        body = {"input": [each.ids for each in tokenizer.encode_batch(texts)], "encoding_format": "base64"}
        found = client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in found]

    run.__doc__ = "Q8_0"
    return run


def sentence_transformers(model: Path, threads: int, home: Path, precision: str) -> Run:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    encode = SentenceTransformer(str(model), device="cpu").to(getattr(torch, precision)).encode
    return lambda texts, batch: encode(texts, batch_size=batch)


def safeserve(model: Path, threads: int, home: Path, variant: str) -> Run:
    """What a user gets, with the engine's process and all. `variant` is a precision, or zero-shot."""
    import safeserve

    precision = "auto" if variant == "zero-shot" else variant
    loaded = safeserve.load(model, threads=threads, precision=precision, wait_for_compile=True)

    def run(texts: list[str], more: Any) -> Any:
        if variant != "zero-shot":
            return loaded.predict(texts)
        answers = [loaded.predict(text, candidate_labels=more) for text in texts]
        return [[each["scores"][each["labels"].index(label)] for label in more] for each in answers]

    run.__doc__ = "{precision}, {mode}".format(**loaded.status())
    return run


def zero_shot(model: Path, threads: int, home: Path, batch: str) -> Run:
    import torch
    import transformers

    torch.set_num_threads(threads)
    pipeline = transformers.pipeline("zero-shot-classification", str(model), device="cpu", batch_size=int(batch))

    def run(texts: list[str], labels: list[str]) -> Any:
        answers = [pipeline(text, candidate_labels=labels) for text in texts]
        return [[each["scores"][each["labels"].index(label)] for label in labels] for each in answers]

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
