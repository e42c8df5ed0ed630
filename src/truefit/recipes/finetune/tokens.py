"""Turning rows into tokens, and marking those that carry a loss."""

from os.path import commonprefix
from typing import Any, NamedTuple

from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.wording import cause_of

IGNORED = -100

_LONGEST_TOKEN = 64  # characters, on average over a row. A tokenizer takes over 100 bytes for each that it is given
_MARKER = "\ue000answer\ue001"

Messages = list[dict[str, str]]


class Encoded(NamedTuple):
    ids: list[int]
    labels: list[int]  # empty for a classifier
    was_cut: bool


class Encoder:
    """No row gets more than `length` tokens."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer, self._length, self._characters = tokenizer, length, length * _LONGEST_TOKEN
        first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.opening = [first] if tokenizer("a")["input_ids"][:1] == [first] else []
        self.closing = [] if last is None else [last]

    def plain(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def labelled(self, text: str) -> Encoded:
        ids = self._tokenizer(text[: self._characters])["input_ids"]
        if not ids:
            raise BadSample("the tokenizer finds no token in its text")
        if len(ids) <= self._length:
            return Encoded(ids, [], len(text) > self._characters)
        ids = self._tokenizer(text[: self._characters], truncation=True, max_length=self._length)["input_ids"]
        return Encoded(ids, [], True)

    def text(self, text: str) -> Encoded:
        return self.completion(["", text])

    def completion(self, pair: list[str]) -> Encoded:
        """The prompt is tokenized alone, as it will be when the model is asked."""
        prompt = self.opening + self.plain(pair[0][-self._characters :])
        answer = self.plain(pair[1][: self._characters])
        answer += self.closing if answer[-1:] != self.closing else []
        clipped = max(map(len, pair)) > self._characters
        return self._fitted(prompt + answer, [IGNORED] * len(prompt) + answer, clipped)

    def chat(self, whole: Messages) -> Encoded:
        messages = self._clipped(whole)
        text = self._rendered(messages)
        tokens = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, ends = tokens["input_ids"], [end for _, end in tokens["offset_mapping"]]
        labels, reach = [IGNORED] * len(ids), len(ids)
        for number in (number for number, message in enumerate(messages) if message["role"] == "assistant"):
            start, stop = self._answer_in(text, messages, number)
            inside = [index for index, end in enumerate(ends) if start < end <= stop]
            for index in inside:
                labels[index] = ids[index]
            reach = min(reach, inside[0] + self._length) if inside else reach
            if inside and inside[-1] >= reach:  # later answers would be cut off
                break
        return self._fitted(ids, labels, messages != whole)

    def _fitted(self, ids: list[int], labels: list[int], clipped: bool) -> Encoded:
        """A row loses its end. If the answer would then get under half of the length, the prompt loses its start."""
        first = next((index for index, label in enumerate(labels) if index and label != IGNORED), None)
        if first is None:
            raise BadSample("the tokenizer leaves no token of it to predict")
        kept = len(self.opening) if ids[: len(self.opening)] == self.opening else 0
        dropped = max(first + min(len(ids) - first, self._length // 2) - self._length, 0)
        fitted = [(row[:kept] + row[kept + dropped :])[: self._length] for row in (ids, labels)]
        return Encoded(fitted[0], fitted[1], clipped or len(ids) > self._length)

    def _clipped(self, messages: Messages) -> Messages:
        """Without text that lies too far from the first answer to be kept."""
        clipped, since_answer = [], 0
        for message in messages:
            content, is_answer = message["content"], message["role"] == "assistant"
            content = content[: self._characters] if is_answer or since_answer else content[-self._characters :]
            clipped.append(message | {"content": content})
            since_answer += len(content) if is_answer or since_answer else 0
            if is_answer and since_answer >= self._characters:
                break
        return clipped

    def _answer_in(self, text: str, messages: Messages, number: int) -> tuple[int, int]:
        """Where an answer stands in the text, with what ends its turn. Few templates mark that themselves."""
        marked = [*messages[:number], messages[number] | {"content": _MARKER}, *messages[number + 1 :]]
        before, found, after = self._rendered(marked).partition(_MARKER)
        if not found:
            raise BadSample(f"the chat template leaves message {number + 1} out")
        start, stop = _alike(before, text), len(text) - _alike(after[::-1], text[::-1])
        end_of_turn = self._rendered(marked[: number + 1]).partition(_MARKER)[2]
        return start, stop + _alike(end_of_turn, text[stop:])

    def _rendered(self, messages: Messages) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception as error:  # a template raises what it likes, as for roles that do not alternate
            raise BadSample(f"the chat template refuses it: {cause_of(error)}") from None


def _alike(first: str, second: str) -> int:
    """How many characters they have in common at the start."""
    return len(commonprefix([first, second]))  # noqa: RUF071 - these are no paths
