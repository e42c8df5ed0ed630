"""What a template, a tokenizer or an export would drop is kept, refused or named."""

import datetime
from importlib.resources import files

import pytest
import transformers as hf

import truefit
from tests.recipes.finetune import toys
from tests.recipes.finetune.toys import assistant, user
from truefit.recipes.finetune import record
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.rows import RowReader
from truefit.recipes.finetune.tokens import Encoder

CHATS = [{"messages": [user("q" * length), assistant("r" * length)]} for length in range(1, 9)]


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def call(**arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


@pytest.mark.parametrize(
    ("family", "chat", "lost"),
    [
        ("qwen2_5", [{"role": "developer", "content": "Be brief."}, user("q"), assistant("r")], "text of message 1"),
        ("llama3_1", [user("q"), assistant("I will look.", tool_calls=[call(a=1)])], "text of message 2"),
        ("gptoss", [user("q"), assistant("", tool_calls=[call(a=1), call(a=2)])], "a call of message 2"),
    ],
)
def test_a_message_that_the_template_leaves_out(family, chat, lost):
    with pytest.raises(truefit.DataError, match=lost):
        truefit.chat_data([chat], toys.byte_tokenizer(template(family)), 4000)


def test_a_part_that_it_leaves_out_and_an_unused_key_are_named(capsys):
    row = {"messages": [user("q"), assistant("<think>Hmm.</think>Yes.")], "context": "c"}
    truefit.chat_data([row], toys.byte_tokenizer(template("deepseek_r1_distill")))
    said = capsys.readouterr().err
    assert "leaves a part of some messages out" in said and "'context'" in said


def test_a_null_among_a_calls_arguments_stays():
    tokenizer, chat = toys.byte_tokenizer(template("qwen2_5")), [user("q"), assistant("", tool_calls=[call(due=None)])]
    [sample], _ = truefit.chat_data([chat], tokenizer, 4000)
    assert tokenizer.decode(sample["input_ids"]) == tokenizer.apply_chat_template(chat, tokenize=False)


def test_a_completion_gets_no_space_of_the_tokenizers():
    words = ["<unk>", "<s>", "</s>", "▁", "A", ":", "y", "▁A", "▁y"]
    tokenizer = hf.LlamaTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[("▁", "A"), ("▁", "y")])
    found = Encoder(tokenizer, 64).completion(["A: ", "y"])
    assert tokenizer.convert_ids_to_tokens(found.ids)[-4:] == [*tokenizer.tokenize("A: y"), "</s>"]


def test_keys_beside_a_text_and_beside_whole_chats():
    for key, value in (("kto_tag", False), ("loss_mask", [0, 1])):
        with pytest.raises(BadSample, match=key):
            RowReader().read({"text": "q", key: value})
    system, sides = {"role": "system", "content": "s"}, [[user("q"), assistant(answer)] for answer in "ab"]
    chosen, _ = RowReader().read({"prompt": [system], "chosen": sides[0], "rejected": sides[1]}).value
    assert [message["content"] for message in chosen["messages"]] == ["s", "q", "a"]


@pytest.mark.slow
def test_a_template_that_writes_the_date_resumes_on_another_day(tmp_path, monkeypatch):
    class Yesterday(datetime.datetime):
        @classmethod
        def now(cls):
            return super().now() - datetime.timedelta(1)

    model = toys.saved(toys.llama, tmp_path / "base")
    options = {"chat_template": template("llama3_2"), "val_data": CHATS, "device": "cpu", "answers": 0}
    with monkeypatch.context() as patch:
        patch.setattr(record, "datetime", Yesterday)
        patch.setattr("transformers.utils.chat_template_utils.datetime", Yesterday)
        first = truefit.finetune(model, CHATS, tmp_path / "run", steps=1, **options)
    with pytest.warns(truefit.TruefitWarning, match="The schedule was for 1 steps"):
        assert truefit.finetune(model, CHATS, tmp_path / "run", steps=2, **options).before == first.before


@pytest.mark.slow
@pytest.mark.parametrize(("lr", "is_undone"), [(1e-6, True), (1e-2, False)])
def test_an_export_whose_rounding_undoes_the_training_says_so(lr, is_undone, tmp_path, capsys):
    base = toys.saved(
        lambda: (lambda model, tokenizer: (model.bfloat16(), tokenizer))(*toys.llama()), tmp_path / "base"
    )
    options = {"val_data": CHATS, "device": "cpu", "answers": 0, "export_dtype": "bfloat16"}
    truefit.finetune(base, CHATS, tmp_path / "run", steps=4, lr=lr, **options)
    assert ("Rounding has undone some of the training" in capsys.readouterr().err) == is_undone
