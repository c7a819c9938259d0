"""Real generators on real TorchServe and on the built-in server, called by real clients."""

import contextlib
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import huggingface_hub
import openai
import psutil
import pydantic
import pytest
from huggingface_hub.errors import ValidationError
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import drill
import harness
import hosts
import models
import references
from paths import ANY_SPEED
from safeserve.checkpoint.archive import PACKAGE
from safeserve.cli.main import main

PROMPTS = ["The capital of France is", "Once upon a time", "東京は日本の", "😀 😀 😀", *models.texts(8, longest=12)]
CHAT = [{"role": "user", "content": "Name three colours."}]


def ask(prompt, **parameters):
    return {"inputs": prompt, "parameters": {"details": True, "return_full_text": False, **parameters}}


def assert_like_generate(reference, prompt, tokens, text, count):
    assert "".join(token["text"] for token in tokens) == text
    reference.compare(prompt, [token["id"] for token in tokens], text, max_new_tokens=count)


def check_prompts(server, reference, clients, streamed, path="/invocations", count=12):
    def call(prompt):
        if streamed:
            events = list(harness.events(server.port, ask(prompt, max_new_tokens=count), path))
            return [event["token"] for event in events], events[-1]["generated_text"]
        [answer] = server.post(ask(prompt, max_new_tokens=count), path).json()
        return answer["details"]["tokens"], answer["generated_text"]

    with ThreadPoolExecutor(clients) as pool:
        for prompt, answer in zip(PROMPTS, list(pool.map(call, PROMPTS)), strict=True):
            assert_like_generate(reference, prompt, *answer, count)


@pytest.fixture(scope="module")
def gpt2():
    return models.Reference(models.downloaded(models.DISTILGPT2))


@pytest.fixture(scope="module", params=["--server=torchserve", "--server=builtin"])
def host(request):
    return request.param


@pytest.fixture(scope="module")
def server(host, tmp_path_factory):
    home = tmp_path_factory.mktemp("gpt2")
    with harness.safeserve(models.DISTILGPT2, home, host, "--compile=native,eager") as server:
        assert server.wait(settled=True)["mode"] == "native", server.status()["attempts"]
        yield server


@contextlib.contextmanager
def long_stream(home, *flags):
    """A server of its own, and a stream of 400 tokens that has begun."""
    folder = models.save_generator(home / "m", "llama", max_position_embeddings=1024)
    with harness.safeserve(folder, home, "--compile=off", *flags) as server:
        engine = psutil.Process(server.wait()["engine_pid"])
        events = harness.events(server.port, ask("a", max_new_tokens=400, min_new_tokens=400))
        next(events)
        engine.suspend()
        yield server, engine, events


@pytest.mark.slow
def test_eager_text_is_generates(gpt2, tmp_path):
    with harness.safeserve(models.DISTILGPT2, tmp_path, "--server=builtin", "--compile=off") as server:
        server.wait()
        check_prompts(server, gpt2, 6, streamed=False)
        references.assert_manual_holds(lambda body: server.post(body).json(), models.DISTILGPT2)


@pytest.mark.slow
def test_a_family_that_is_not_native_gives_generates_text_once_compiled(tmp_path):
    folder = models.save_generator(tmp_path / "m", "gpt_neox", num_hidden_layers=1, max_position_embeddings=128)
    with harness.safeserve(folder, tmp_path, env=ANY_SPEED) as server:
        assert server.wait(settled=True)["mode"] == "aot", server.status()["attempts"]
        for clients, streamed in ((1, False), (6, True)):
            check_prompts(server, models.Reference(folder), clients, streamed)


@pytest.mark.parametrize(("clients", "streamed"), [(1, False), (6, False), (6, True)])
def test_native_text_is_generates(server, gpt2, clients, streamed):
    assert server.wait(settled=True)["mode"] != "eager"
    check_prompts(server, gpt2, clients, streamed)


def test_the_hub_client_generates_and_streams(server, gpt2):
    client = huggingface_hub.InferenceClient(f"http://127.0.0.1:{server.port}/invocations", token="dummy")
    new = gpt2.tokenizer.decode(gpt2.generate(PROMPTS[0], max_new_tokens=12)[0])
    assert client.text_generation(PROMPTS[0], max_new_tokens=12) == PROMPTS[0] + new
    assert "".join(client.text_generation(PROMPTS[0], max_new_tokens=12, stream=True)) == new
    stopped = client.text_generation(PROMPTS[0], stop=["French"], details=True, return_full_text=False)
    assert (stopped.generated_text, stopped.details.finish_reason) == (" the capital of the French", "stop_sequence")
    sampled = {"max_new_tokens": 12, "temperature": 1.5, "top_p": 0.9, "seed": 3, "details": True}
    *_, last = client.text_generation(PROMPTS[0], stream=True, **sampled)
    assert last.details.seed == 3
    assert last.generated_text == client.text_generation(PROMPTS[0], **sampled).generated_text != PROMPTS[0] + new
    with pytest.raises(ValidationError, match="max_new_tokens"):
        client.text_generation("a", max_new_tokens=-1, stream=True)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (ask("a", max_new_tokens=1_000_000), "limit of 1,024 tokens"),
        (ask("a", max_new_tokens=-1), "max_new_tokens must be a whole number from 1 up, or null. Got: -1."),
        (ask("a", max_new_tokens="ten"), 'Got: "ten"'),
        (ask("a", colour=1), "colour"),
        (ask("a " * 2000, truncate=False) | {"stream": True}, "the limit is 1,023"),
        ({"inputs": ["a", None]}, "inputs[1] must be a string"),
        ({"inputs": [["a"]]}, "inputs[0] must be a string"),
        ({"inputs": 7}, "inputs must be a string"),
        ({"messages": CHAT}, "no chat template"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests_get_a_400_that_names_the_cause(server, body, cause):
    reply = server.post(body)
    assert reply.status == 400
    assert cause in reply.json()["error"]


def test_odd_requests_get_answers(server):
    def texts(inputs):
        return [each["generated_text"] for [each] in server.post({"inputs": inputs, "max_new_tokens": 1}).json()]

    assert texts([]) == []
    assert [text[:5] for text in texts(["", "Hello", "\ud83d cut"])] == [" The", "Hello", "\ufffd cut"]
    [clamped] = server.post(ask(" a" * 1020, max_new_tokens=128)).json()
    assert (clamped["details"]["generated_tokens"], "clamped from 128 to 4" in clamped["warnings"][0]) == (4, True)
    [cut] = server.post(ask("word " * 200_000, max_new_tokens=2, min_new_tokens=2)).json()
    assert (cut["details"]["generated_tokens"], cut["truncated"]) == (2, True)


def test_a_short_request_is_answered_while_a_long_one_runs_and_a_closed_stream_stops(server):
    with contextlib.closing(harness.events(server.port, ask("a", max_new_tokens=1000, min_new_tokens=1000))) as long:
        next(long)
        assert server.post(ask("b", max_new_tokens=5)).status == 200
        assert server.status()["open_requests"] == 1
    harness.wait_for(lambda: server.status()["open_requests"] == 0, 60, "the stream to stop")
    metrics = harness.Client(int(server.log.partition("/metrics")[0].rpartition(":")[2]))

    def abandoned():
        lines = metrics.send("GET", "/metrics").body.decode().splitlines()
        return any('outcome="abandoned"' in line and line.endswith(" 1.0") for line in lines)

    harness.wait_for(abandoned, 20, "the count of abandoned streams")


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.3, "seed": 5, "grammar": {"type": "regex", "value": "( [a-z]{1,3})+"}}]
)
def test_a_stream_survives_its_engines_deaths_without_losing_or_repeating_text(server, sampling):
    body = ask(PROMPTS[2], max_new_tokens=90, min_new_tokens=90, **sampling)
    [expected], before, events = server.post(body).json(), server.status()["restarts"], []
    killed = None
    for event in harness.events(server.port, body):
        events.append(event)
        if len(events) in (10, 45):
            engine = drill.Target(server).engine(other_than=killed)
            engine.kill()
            killed = engine.pid
    server.wait(60, restarts=before + 2)
    assert [event["index"] for event in events] == list(range(1, 91))
    assert "".join(event["token"]["text"] for event in events) == expected["generated_text"]


def test_sigterm_lets_a_stream_finish(tmp_path, host):
    with long_stream(tmp_path, host) as (server, engine, events):
        server.process.terminate()
        harness.wait_for(lambda: "stopping once" in server.log, 10, "the drain")
        engine.resume()
        assert list(events)[-1]["details"]["generated_tokens"] == 400
        assert server.process.wait(30) == 0


def test_an_error_in_the_middle_of_a_stream_is_its_last_event(tmp_path, host):
    with long_stream(tmp_path, host, "--request-timeout=4") as (server, engine, events):
        *tokens, last = events
        assert (last["code"], last["type"], all("token" in each for each in tokens)) == (504, "timeout", True)
        engine.resume()
        assert server.post(ask("a", max_new_tokens=2)).status == 200


def test_chat_through_the_openai_and_hub_clients(tmp_path):
    reference = models.Reference(models.downloaded(models.SMOLLM))
    prompt = reference.tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    expected = reference.tokenizer.decode(reference.generate(prompt, max_new_tokens=16)[0], skip_special_tokens=True)
    with harness.safeserve(models.SMOLLM, tmp_path, "--precision=float32", "--name=m") as server:
        assert server.wait(settled=True)["mode"] == "native"
        url = f"http://127.0.0.1:{server.port}/predictions/m"
        client, body = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy"), {"model": "m", "max_tokens": 16}
        body["extra_body"] = {"prompt_cache_key": "one user"}
        reply = client.chat.completions.create(messages=CHAT, **body)
        assert reply.choices[0].message.content == expected
        assert reply.usage.prompt_tokens == len(reference.tokenizer(prompt).input_ids)
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(messages=CHAT, **body, **usage)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
        assert chunks[-1].choices[0].finish_reason == reply.choices[0].finish_reason
        assert last.usage.total_tokens == reply.usage.total_tokens
        assert [each.usage.prompt_tokens_details.cached_tokens for each in (reply, last)] == [0, 32]

        class Colours(pydantic.BaseModel):
            names: list[Literal["red", "green", "blue"]] = pydantic.Field(min_length=1, max_length=3)

        parsed = client.chat.completions.parse(model="m", messages=CHAT, response_format=Colours)
        assert parsed.choices[0].message.parsed.names
        # The client builds its objects without checking them.
        for kind, parsed in ((ChatCompletion, [reply]), (ChatCompletionChunk, [*chunks, last])):
            for each in parsed:
                kind.model_validate(each.to_dict(), strict=True)
        [choice] = client.completions.create(prompt=prompt, stop=expected[8:12], **body).choices
        assert (choice.text, choice.finish_reason) == (expected.partition(expected[8:12])[0], "stop")
        hub = huggingface_hub.InferenceClient(url, token="dummy")
        assert hub.chat_completion(CHAT, max_tokens=16).choices[0].message.content == expected
        check_prompts(server, reference, 12, streamed=True, count=6)


@pytest.mark.slow
def test_a_packaged_t5_translates_on_plain_torchserve(tmp_path):
    reference = models.Reference(models.downloaded(models.T5))
    assert main(["package", "--no-compare", models.T5, "-o", str(tmp_path / "store/t5.mar"), "--compile=off"]) == 0
    with hosts.plain_torchserve(tmp_path, "--models", "t5.mar") as (server, _):
        check_prompts(server, reference, 6, streamed=True)
        text = "translate English to German: " + "The shop by the river opens at nine, and it closes late. " * 5
        [whole], [capped] = (server.post({"inputs": text, **more}).json() for more in ({}, {"max_length": 30}))
        for answer, parameters in ((whole, {"max_new_tokens": 256}), (capped, {"max_length": 30})):
            ids = reference.generate(text, **parameters)[0]
            assert answer == {"generated_text": reference.tokenizer.decode(ids, skip_special_tokens=True)}
        assert len(whole["generated_text"]) > len(capped["generated_text"])


def test_users_of_torchserves_example_change_only_the_handler(gpt2, tmp_path):
    """Their archive has no tokenizer, names it in its settings, and is registered with a batch size."""
    (archive := tmp_path / "store" / "gpt").mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (archive / name).symlink_to(models.downloaded(models.DISTILGPT2) / name)
    shutil.copy(PACKAGE.parent / "inference.py", archive)
    described = {"modelName": "gpt", "modelVersion": "1", "handler": "inference.py", "configFile": "model-config.yaml"}
    (archive / "MAR-INF").mkdir()
    (archive / "MAR-INF/MANIFEST.json").write_text(json.dumps({"runtime": "python", "model": described}))
    (archive / "model-config.yaml").write_text(
        f"minWorkers: 1\nmaxWorkers: 1\nhandler:\n  model_name: {models.DISTILGPT2}\n  mode: text_generation\n"
        "  max_length: 7\n  model_parallel: false\npt2:\n  compile:\n    enable: True\n    backend: inductor\n"
        "    mode: reduce-overhead\n"
    )
    (prompt := tmp_path / "input.txt").write_text(PROMPTS[0] + "\n")
    with hosts.plain_torchserve(tmp_path, "--enable-model-api") as (server, management):
        registered = management.send("POST", "/models?url=gpt&batch_size=4&max_batch_delay=200&initial_workers=1")
        assert registered.status == 200, server.log[-3000:]
        path = "/predictions/gpt"
        assert server.post({"safeserve": "status"}, path).json()["ladder"][0] == "reduce-overhead"
        command = ["curl", "-sS", "--fail", f"http://127.0.0.1:{server.port}{path}", "-T", prompt]
        texts = {subprocess.check_output(command, text=True, timeout=60) for _ in range(4)}
        assert len(texts) > 1  # The example samples.
        assert all(text.startswith(PROMPTS[0] + " ") for text in texts)
        [answer] = server.post(ask("a", min_new_tokens=7), path).json()
        assert answer["details"]["generated_tokens"] == 7

        greedy = ask(PROMPTS[1], do_sample=False, max_new_tokens=12)
        with ThreadPoolExecutor(4) as pool:  # one batch: a stream, a plain request and two bad ones
            stream = pool.submit(list, harness.events(server.port, greedy, path))
            replies = list(pool.map(lambda body: server.post(body, path), [greedy, {"inputs": None}, b""]))
        assert [reply.status for reply in replies] == [200, 400, 400]
        text = replies[0].json()[0]["generated_text"]
        assert_like_generate(gpt2, PROMPTS[1], [event["token"] for event in stream.result()], text, 12)
