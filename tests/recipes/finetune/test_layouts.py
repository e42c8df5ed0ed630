"""Each layout of a row gives the tokens that are written out here, and those of TRL. No model is trained."""

import json
from importlib.resources import files

import datasets
import pytest
import trl

import truefit
from tests.recipes.finetune import toys
from tests.recipes.finetune.toys import assistant, user
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.rows import RowReader
from truefit.recipes.finetune.tokens import Encoder

SYSTEM = {"role": "system", "content": "s"}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"properties": {"The-City": {"type": "string"}}}}}
]
CALL = {"name": "f", "arguments": {"The-City": "Oslo"}}
CALLS = [{"type": "function", "function": CALL}]
RESULT = {"role": "tool", "content": "cold"}
WITH_TOOLS = {"messages": [user("q"), assistant("", tool_calls=CALLS), RESULT, assistant("r")], "tools": TOOLS}


def turns(*texts):
    """ChatML, from "role text". An answer after a star is scored."""
    roles = [text.split(" ", 1) for text in texts]
    return "".join(
        f"<|im_start|>{role}\n" + (f"⟦{text[1:]}<|im_end|>\n⟧" if text[0] == "*" else f"{text}<|im_end|>\n")
        for role, text in roles
    )


def shared(*pairs):
    return [{"from": name, "value": value} for name, value in pairs]


def marked(tokenizer, ids, labels):
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    texts = [
        tokenizer.decode([t]) if n == -100 else f"⟦{tokenizer.decode([t])}⟧" for t, n in zip(ids, labels, strict=True)
    ]
    return "".join(texts).replace("⟧⟦", "")


def fed(row, tokenizer=None):
    tokenizer = tokenizer or toys.byte_tokenizer()
    [sample], _ = truefit.chat_data([row], tokenizer, 4000)
    return marked(tokenizer, sample["input_ids"].tolist(), sample["labels"].tolist())


ONE, TWO = ("user q", "assistant *r"), ("user p", "assistant *o", "user q", "assistant *r")
CONTEXT = ("user p", "assistant o", *ONE)
CALLED = (f"tools {json.dumps(TOOLS)}", "user q", f"assistant *{json.dumps(CALL)}", "tool cold", "assistant *r")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([user("q"), assistant("r")], ONE),
        ({"Messages": [{"Role": "User", "Content": "q"}, assistant([{"type": "text", "text": "r"}])]}, ONE),
        ({"messages": json.dumps([user("q"), assistant("r")]), "tools": "[]", "id": 7}, ONE),
        ({"conversations": shared(("system", "s"), ("human", "q"), ("gpt", "r"))}, ("system s", *ONE)),
        ({"conversations": shared(("human", "q"), ("gpt", "r")), "system": "s"}, ("system s", *ONE)),
        ({"instruction": "q", "input": "", "output": "r"}, ONE),
        ({"instruction": "q", "input": "i", "output": "r", "text": "### q i r"}, ("user q\n\ni", ONE[1])),
        ({"instruction": "q", "output": "r", "history": [["p", "o"]], "system": "s"}, ("system s", *TWO)),
        ({"prompt": [user("q")], "completion": [assistant("r")], "label": True}, ONE),
        ({"prompt": [user("p"), assistant("o"), user("q")], "completion": "r"}, CONTEXT),
        ([user("p"), assistant("o", weight=0), user("q"), assistant("r", weight=1.0)], CONTEXT),
        ([user("p"), assistant("o", train=False), user("q") | {"masked": True}, assistant("r", masked=False)], CONTEXT),
        ([user("q"), assistant("r", reasoning_content="why")], ("user q", "assistant *(why)r")),
        (WITH_TOOLS, CALLED),
        (
            {"messages": [user("q"), assistant(None, function_call=CALL), RESULT, assistant("r")], "tools": TOOLS},
            CALLED,
        ),
        (
            {
                "conversations": shared(
                    ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "cold"), ("gpt", "r")
                ),
                "tools": json.dumps(TOOLS),
            },
            CALLED,
        ),
    ],
    ids=range(16),
)
def test_each_layout_of_a_chat(row, expected):
    assert fed(row) == turns(*expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "completion": "r", "label": False}, "may be a bad example"),
        ({"prompt": [user("q")], "completion": [assistant("r")], "label": "FALSE"}, "may be a bad example"),
        ({"instruction": "q", "output": "r", "kto_tag": False}, "may be a bad example"),
        ({"messages": [user("q"), assistant("r")], "weight": 0.5}, "cannot be weighted"),
        ({"text": "q", "weight": 0}, "cannot be weighted"),
        ({"messages": [user("q"), assistant("r", weight=0.5)]}, "message 2, its 'weight' is '0.5'"),
        ({"messages": [user("q"), assistant("r", weight=0)]}, "no message from the assistant that is scored"),
        ({"messages": [user("q") | {"weight": 1}, assistant("r")]}, "only the assistant's answers"),
        ({"messages": [user("q"), assistant("r")], "images": ["a.png"]}, "'images', which cannot be honoured"),
        ({"messages": [user([{"type": "image"}]), assistant("r")]}, "only text is read"),
        ({"messages": [SYSTEM, user("q"), assistant("r")], "system": "t"}, "another system message"),
        ({"prompt": "q", "completion": "r", "system": "s"}, "needs a chat template"),
        ({"question": "q", "chosen": "The a", "rejected": "The b"}, "no 'prompt'"),
        ({"chosen": [user("p"), assistant("a")], "rejected": [user("q"), assistant("b")]}, "to the same messages"),
        ({"prompt": "q", "chosen": "a", "rejected": None}, "its 'rejected' is empty"),
    ],
    ids=range(15),
)
def test_a_key_that_changes_the_meaning_is_not_dropped(row, message):
    with pytest.raises(BadSample, match=message):
        RowReader().read(row)


def test_what_the_template_leaves_out_is_refused_or_named(capsys):
    plain = toys.byte_tokenizer(toys.TEMPLATE)
    with pytest.raises(truefit.DataError, match=r"chats\[0\]: the chat template leaves its 'tool_calls' out"):
        fed(WITH_TOOLS, plain)
    with pytest.raises(truefit.DataError, match="leaves its 'tools' out"):
        fed({"messages": [user("q"), assistant("r")], "tools": TOOLS}, plain)
    fed([user("q"), assistant("r", reasoning_content="why")], plain)
    assert "makes no use of 'reasoning_content'" in capsys.readouterr().err
    fed([user("q"), assistant("", tool_calls=[{"function": CALL | {"arguments": '{"a": 1}'}}])])
    assert "puts in quotes once more" in capsys.readouterr().err


def test_the_options_of_a_row_reach_the_template():
    tokenizer = toys.byte_tokenizer("{{ mood }}{{ documents[0].text }}" + toys.CHATML)
    row = {"messages": [user("q"), assistant("r")], "chat_template_kwargs": {"mood": "glad"}}
    row["documents"] = [{"text": "!"}]
    assert fed(row, tokenizer) == "glad!" + turns(*ONE)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gemma4_v7"])
def test_real_templates_have_the_answers_where_trl_marks_them(family):
    source = (files("trl") / f"chat_templates/{family}_training.jinja").read_text("utf-8")
    tokenizer = toys.byte_tokenizer(source)
    calls, result = [CALLS[0] | {"id": "a" * 9}], RESULT | {"tool_call_id": "a" * 9, "name": "f"}
    messages = [user("q"), assistant("", tool_calls=calls), result, assistant("r"), user("p"), assistant("o")]
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "d"}}]
    found = tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    labels = [
        token if scored else -100 for token, scored in zip(found["input_ids"], found["assistant_masks"], strict=True)
    ]
    expected = marked(tokenizer, found["input_ids"], labels)
    assert fed({"messages": messages, "tools": tools}, tokenizer) == expected


def test_text_that_was_formatted_beforehand_has_one_start_token():
    encoder = Encoder(tokenizer := toys.byte_tokenizer(), 16)
    for start in ("", "<s>", "\n<s>"):
        assert marked(tokenizer, *encoder.text(f"{start}b<|endoftext|>")[:2]) == "<s>⟦b<|endoftext|>⟧"
        assert marked(tokenizer, *encoder.completion([f"{start}b", "c"])[:2]) == "<s>b⟦c<|endoftext|>⟧"
    assert tokenizer.decode(encoder.labelled("<s>b").ids) == "<s>b"


def test_a_long_pair_keeps_one_prompt_for_both():
    tokenizer = toys.byte_tokenizer()
    sides = Encoder(tokenizer, 8).completions([["bcdefghi", "y"], ["bcdefghi", "nnnnnnnn"]])
    assert [marked(tokenizer, *side[:2]) for side in sides] == ["<s>ghi⟦y<|endoftext|>⟧", "<s>ghi⟦nnnn⟧"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        [
            {"conversations": shared(("user", "q" * n), ("assistant", "r"), ("user", "p"), ("assistant", "o" * n))}
            for n in range(1, 33)
        ],
        [
            {"prompt": [user("p"), assistant("o"), user("q" * n)], "completion": [assistant("r" * n)]}
            for n in range(1, 33)
        ],
        [{"messages": [*WITH_TOOLS["messages"][:3], assistant("r" * n)], "tools": TOOLS} for n in range(1, 33)],
        [{"prompt": "q" * n, "completion": " a" * n} for n in range(1, 33)],
        [{"text": "q a" * n} for n in range(1, 33)],
    ],
    ids=["ShareGPT", "lists", "tools", "prompts", "texts"],
)
def test_the_loss_is_that_of_trl(rows, model, tmp_path):
    data = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    is_chat = not {"prompt", "text"} & rows[0].keys()
    settings = trl.SFTConfig(
        tmp_path / "trl", use_cpu=True, bf16=False, per_device_eval_batch_size=32, assistant_only_loss=is_chat
    )
    own = data.map(trl.maybe_convert_to_chatml, remove_columns=[*{"conversations"} & {*data.features}])
    expected = trl.SFTTrainer(str(model(toys.llama)), settings, train_dataset=own, eval_dataset=own).evaluate()
    done = truefit.finetune(model(toys.llama), data, tmp_path / "run", val_data=data, steps=1, answers=0, device="cpu")
    assert done.before["loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
