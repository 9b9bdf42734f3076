import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from kvstore.stubs.kvmesh_pb2 import Vocabulary
from kvstore.vocabulary import describe_tokenizer
from router.conversation import Prompt
from router.prompts import Prompter
from testbed.models import byte_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Ünïcode", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "Rain?"}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def tokens(tokenizer):
    prompter = Prompter(describe_tokenizer(tokenizer))
    return lambda **fields: prompter.tokens(Prompt(**fields), 10_000)


def call(arguments):
    return {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}


TOOL_USE = {
    "chat": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
            {"role": "assistant", "content": None, "tool_calls": [call('{"city":"Oslo"}')]},
            {"role": "tool", "content": "Yes.", "tool_call_id": "1"},
        ],
        "tools": [{"function": dict(reversed(FUNCTION.items())), "type": "function"}],
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
            {"type": "function_call", "call_id": "1", **call('{"city":"Oslo"}')["function"]},
            {"type": "function_call_output", "call_id": "1", "output": "Yes."},
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            QUESTION,
            {
                "role": "assistant",
                "content": [
                    {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Yes."}],
            },
        ],
        "tools": [{"name": "weather", "description": "Ünïcode", "input_schema": SCHEMA}],
    },
}


@pytest.mark.parametrize("api", TOOL_USE)
def test_tools_and_their_calls_give_the_templates_own_tokens(tokenizer, tokens, api):
    messages = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call({"city": "Oslo"})]},
        {"role": "tool", "content": "Yes."},
    ]
    tools = [{"type": "function", "function": FUNCTION}]
    wanted = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
    assert tokens(**TOOL_USE[api]) == (wanted["input_ids"], 0)


def test_a_continued_message_is_left_open(tokenizer, tokens):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    wanted = tokenizer.apply_chat_template(messages, **options)["input_ids"]
    assert tokens(messages=messages, **options).ids == wanted


def test_a_template_that_loops_over_content_is_given_parts(tokenizer):
    vocabulary = describe_tokenizer(tokenizer)
    vocabulary.chat_template = (
        "{% for m in messages %}{% for p in m['content'] %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    found = Prompter(vocabulary).tokens(Prompt(messages=[QUESTION]), 100)
    assert found.ids == tokenizer.encode("Rain?")


def test_an_image_ends_what_is_predicted_and_still_counts_as_load(tokenizer, tokens):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    ids, more = tokens(messages=[{"role": "user", "content": parts}, QUESTION])
    assert (tokenizer.decode(ids), more > 500) == ("<|start|>user\nSee\n", True)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"prompt": [1, -1]},
        {"prompt": [2**40]},
        {"prompt": [1, "a"]},
        {"prompt": {"a": 1}},
        {"messages": 3},
        {"messages": [3]},
        {"messages": [{"role": "user", "content": [3]}]},
        {"messages": [QUESTION], "tools": [3]},
        {"messages": [QUESTION], "chat_template_kwargs": 3},
        {"messages": [], "continue_final_message": True},
    ],
)
def test_a_bad_request_is_left_for_the_engine_to_refuse(tokens, fields):
    assert tokens(**fields).ids == []


def test_a_tokeniser_that_is_not_bpe_works_too():
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    prompter = Prompter(Vocabulary(tokenizer_json=words.to_str()))
    assert prompter.tokens(Prompt(prompt="b a c"), 100).ids == [2, 1, 0]


def test_with_no_tokeniser_ids_still_work_and_text_counts_as_load():
    prompter = Prompter(Vocabulary())
    assert prompter.tokens(Prompt(prompt=[5, 6]), 100) == ([5, 6], 0)
    assert prompter.tokens(Prompt(prompt="word" * 20), 100) == ([], 20)
