"""How a chat that is too long is cut."""

import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import models
from generators import Generator
from properties import examples
from safeserve.core.errors import RequestError
from safeserve.core.jobs import Chat
from safeserve.core.options import SamplingParams


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """Gives the prompt that a chat becomes, within 63 tokens, or within 44 if it has to be cut."""
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    words = transformers.AutoTokenizer.from_pretrained(models.DISTILGPT2, chat_template=template)
    task = Generator(models.save_generator(tmp_path_factory.mktemp("chat") / "m", "gpt2", words)).scheduler._task

    def prepare(*turns):
        messages = Chat([{"role": role, "content": content} for role, content in turns])
        prompt = task.prepare(messages, SamplingParams({"max_new_tokens": 20}))
        return words.decode(prompt.ids), prompt

    return prepare


def test_a_chat_that_is_too_long_drops_its_oldest_messages_and_keeps_its_template(chat):
    turns = [("system", "rules"), ("user", " old" * 9), ("assistant", " reply"), ("user", " a" * 200 + " end")]
    text, prompt = chat(*turns)
    assert (len(prompt.ids), prompt.truncated) == (44, True)
    assert re.fullmatch("<system>rules<user>[ a]+end<assistant>", text)


@pytest.mark.parametrize("rules", [50, 60, 200])
def test_a_system_prompt_that_leaves_no_room_for_the_question_gets_a_400(chat, rules):
    with pytest.raises(RequestError) as caught:
        chat(("system", " rule" * rules), ("user", " why" * 10))
    assert caught.value.kind.status == 400
    assert re.search(rf"the limit is 63 .* take {rules + 9} of them", caught.value.message)


@given(st.integers(0, 70), st.lists(st.integers(0, 30), max_size=4), st.integers(1, 70))
@examples(60)
def test_the_last_message_stays_whole_if_it_fits_and_is_never_emptied(chat, rules, history, question):
    earlier = [(("user", "assistant")[place % 2], " old" * size) for place, size in enumerate(history)]
    system, last = ("system", " rule" * rules), ("user", " why" * question)
    fits = rules + question + 10 <= 63  # with the template's marks
    try:
        text, prompt = chat(system, *earlier, last)
    except RequestError:
        assert not fits
        return
    assert len(prompt.ids) <= 63
    assert text.count(" rule") == rules
    assert text.count(" why") == question if fits else text.count(" why") >= 9
