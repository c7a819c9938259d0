"""The mode native renders chat templates without transformers, and has to get transformers' text."""

import jinja2
import pytest
import transformers

import models
from safeserve.engine.tokens import plain_chat, plain_tokenizer
from safeserve.engine.tokens.plain_tokenizer import PlainTokenizer

TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}\n  <{{ m.role }}>{{ m.content | trim }}{{ eos_token }}\n  {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}",
    "{% set ns = namespace(count=0) %}{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% endif %}"
    "{% set ns.count = ns.count + 1 %}{{ ns.count }}{{ dict(a=m.role) | tojson }}"
    " {%- generation -%} {{ m.content }}{% endgeneration %}|{% endfor %}",
    "{{ strftime_now('%Y') }}{{ tools is none }}{{ mood }}{% for m in messages %}{{ m | tojson(indent=1) if m.role == "
    "'user' else m.content }}{% endfor %}",
]
CHAT = [
    {"role": "system", "content": "<b>"},
    {"role": "user", "content": ' "Zoë" '},
    {"role": "assistant", "content": "Well, "},
]


@pytest.fixture(scope="module")
def stock():
    return transformers.AutoTokenizer.from_pretrained(models.DISTILGPT2)


@pytest.mark.parametrize("template", TEMPLATES)
def test_it_gives_the_same_text(stock, template):
    stock.chat_template = template
    plain = PlainTokenizer(*plain_tokenizer.describe(stock, chats=True))
    for messages, ending in ((CHAT[:2], "add_generation_prompt"), (CHAT, "continue_final_message")):
        asked = {"tokenize": False, ending: True, "mood": "calm"}
        assert plain.apply_chat_template(messages, **asked) == stock.apply_chat_template(messages, **asked)


def test_a_template_that_it_renders_otherwise_rules_the_mode_out(stock):
    stock.chat_template = "{{ dict.fromkeys('ab') }}{{ messages[-1].content }}"
    with pytest.raises(NotImplementedError, match="chat template"):
        plain_tokenizer.describe(stock, chats=True)


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages.pop() }}",
        "{{ namespace(__html__=1) }}",
        "{{ dict.clear(messages[0]) }}",
    ],
)
def test_a_strangers_template_stays_in_its_sandbox(template):
    with pytest.raises(jinja2.TemplateError):
        plain_chat.render(template, CHAT[:2], False, {})
