"""Turning rows into tokens, and marking those that carry a loss."""

from datetime import datetime
from os.path import commonprefix
from typing import Any, NamedTuple

from truefit.recipes.finetune.chat_template import Audit, Template, stop_token
from truefit.recipes.finetune.messages import Message, is_scored
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.record import REVISION
from truefit.recipes.finetune.rows import Chat

IGNORED = -100

_SPACES = ("▁", "Ġ")  # as SentencePiece and byte-level tokens write one
_LONGEST_TOKEN = 64  # characters, on average over a row. A tokenizer takes over 100 bytes for each that it is given


class Encoded(NamedTuple):
    ids: list[int]
    labels: list[int]  # empty for a classifier
    was_cut: bool


class Encoder:
    """No row gets more than `length` tokens.

    Attributes:
        stops: the tokens that the answers so far have ended with.
        turn_stop: the token that ends a turn under the chat template. If it has none, `stop_text` may do that.
    """

    def __init__(self, tokenizer: Any, length: int, revision: int = REVISION, began: datetime | None = None) -> None:
        self._tokenizer, self._length, self._characters = tokenizer, length, length * _LONGEST_TOKEN
        self._revision, self._audit = revision, Audit(reads_content=revision > 1)
        self._began = began or datetime.now()
        first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.opening = [first] if tokenizer("a")["input_ids"][:1] == [first] else []
        self.closing = [] if last is None else [last]
        self.stops: dict[int, None] = dict.fromkeys(self.closing)
        end_of_turn = Template(tokenizer, {}).end_of_turn() if getattr(tokenizer, "chat_template", None) else ""
        self.turn_stop = stop_token(tokenizer, end_of_turn)
        self.stop_text = (self.turn_stop is None and end_of_turn.strip()) or None
        self._special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}

    def plain(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def opened(self, text: str) -> list[int]:
        """With one start token, also if the text was formatted beforehand and has its own."""
        if self.opening and text.lstrip().startswith(self._tokenizer.bos_token):
            text = text.lstrip()
        ids = self.plain(text)
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def labelled(self, text: str) -> Encoded:
        tokenizer, whole = self._tokenizer, text
        usual, text = tokenizer.convert_ids_to_tokens(tokenizer("a")["input_ids"]), text[: self._characters]
        if usual[1:] and usual[0] in tokenizer.all_special_tokens:  # it would add these to any that the text has
            text = text.removeprefix(usual[0])
        if usual[1:] and usual[-1] in tokenizer.all_special_tokens:
            text = text.removesuffix(usual[-1])
        ids = tokenizer(text)["input_ids"]
        if not ids:
            raise BadSample("the tokenizer finds no token in its text")
        if len(ids) <= self._length:
            return Encoded(ids, [], len(whole) > self._characters)
        return Encoded(tokenizer(text, truncation=True, max_length=self._length)["input_ids"], [], True)

    def text(self, text: str) -> Encoded:
        return self.completion(["", text])

    def completion(self, pair: list[str]) -> Encoded:
        """The prompt has the tokens that it will have when the model is asked, also if it ends inside a word.

        Unless that changes the text: some tokenizers put a space before a completion that stands alone.
        """
        prompt, ids, clipped = self._joined(pair)
        if pair[0] and (ids[: len(prompt)] != prompt or self._revision == 1):
            alone = self._closed(self.plain(pair[1][: self._characters]))
            is_spaced = "".join(self._tokenizer.convert_ids_to_tokens(alone[:1])).startswith(_SPACES)
            if self._revision > 1 and is_spaced and not pair[1].startswith((" ", *_SPACES)):
                return self.completions([pair])[0]
            ids = prompt + alone
        return self._fitted(Encoded(ids, [IGNORED] * len(prompt) + ids[len(prompt) :], clipped))[0]

    def completions(self, pairs: list[list[str]]) -> list[Encoded]:
        """A chosen and a rejected one. They start where either text's tokens leave the prompt's, as in TRL."""
        rows = [self._joined(pair) for pair in pairs]
        start = len(commonprefix([rows[0][0], *(ids for _, ids, _ in rows)]))  # noqa: RUF071
        return self._fitted(*(Encoded(ids, [IGNORED] * start + ids[start:], clipped) for _, ids, clipped in rows))

    def chat(self, messages: list[Message], options: dict[str, Any] | None = None) -> Encoded:
        return self.chats([{"messages": messages, "options": options or {}}])[0]

    def chats(self, chats: list[Chat]) -> list[Encoded]:
        """Of those that share a prompt."""
        return self._fitted(*map(self._whole_chat, chats))

    def _joined(self, pair: list[str]) -> tuple[list[int], list[int], bool]:
        prompt, answer = pair[0][-self._characters :], pair[1][: self._characters]
        return self.opened(prompt), self._closed(self.opened(prompt + answer)), max(map(len, pair)) > self._characters

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == self.closing else ids + self.closing

    def _whole_chat(self, chat: Chat) -> Encoded:
        template, clipped = Template(self._tokenizer, chat["options"], self._began), self._clipped(chat["messages"])
        messages, text = template.accepted(clipped)
        self._audit.check(template, text, messages)
        tokens = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, ends = tokens["input_ids"], [end for _, end in tokens["offset_mapping"]]
        labels, reach = [IGNORED] * len(ids), len(ids)
        for number in (number for number, message in enumerate(messages) if is_scored(message)):
            start, stop = template.answer_in(text, messages, number, from_prompt=self._revision > 1)
            inside = [index for index, end in enumerate(ends) if start < end <= stop]
            for index in inside:
                labels[index] = ids[index]
            self._note_stop([ids[index] for index in inside], is_call="tool_calls" in messages[number])
            reach = min(reach, inside[0] + self._length) if inside else reach
            if inside and inside[-1] >= reach:  # later answers would be cut off
                break
        return Encoded(ids, labels, clipped != chat["messages"])

    def _note_stop(self, answer: list[int], *, is_call: bool) -> None:
        """A call of a tool may have an end of its own."""
        if self.turn_stop is not None:
            self.stops[self.turn_stop] = None
        if is_call and self.turn_stop not in answer and answer and answer[-1] in self._special:
            self.stops[answer[-1]] = None

    def _fitted(self, *rows: Encoded) -> list[Encoded]:
        """A row loses its end. If an answer would then get under half of the length, the prompt loses its start."""
        dropped = 0
        for ids, labels, _ in rows:
            first = next((index for index, label in enumerate(labels) if index and label != IGNORED), None)
            if first is None:
                raise BadSample("the tokenizer leaves no token of it to predict")
            dropped = max(dropped, first + min(len(ids) - first, self._length // 2) - self._length)
        kept = len(self.opening) if rows[0].ids[: len(self.opening)] == self.opening else 0

        def fitted(row: list[int]) -> list[int]:
            return (row[:kept] + row[kept + dropped :])[: self._length]

        return [Encoded(fitted(ids), fitted(labels), cut or len(ids) > self._length) for ids, labels, cut in rows]

    def _clipped(self, messages: list[Message]) -> list[Message]:
        """Without text that lies too far from the first answer to be kept."""
        clipped, since_answer = [], 0
        for message in messages:
            content, is_answer = message["content"], is_scored(message)
            if isinstance(content, str):
                content = content[: self._characters] if is_answer or since_answer else content[-self._characters :]
                since_answer += max(len(content), 1) if is_answer or since_answer else 0
            clipped.append(message | {"content": content})
            if is_answer and since_answer >= self._characters:
                break
        return clipped
