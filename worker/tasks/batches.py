"""From a corpus to batches of token ids, the same on every worker."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from eigenstream.core.errors import InputError, first_line
from eigenstream.store.documents import Blanks, Chat, Document, Labelling, check_text, documents

USUAL_LENGTH = 512
# Checkpoints count a shard's position in batches, so these two cannot change without a new format.
_BATCH_TOKENS = 2048
_SORTED_TOGETHER = 256  # sequences; batching those of like length saves padding
_TOKENISED_TOGETHER = 1 << 19  # characters; a tokenizer spreads one call's texts over the cores

Span = tuple[int, int]  # a token's characters in its text


@dataclass(frozen=True)
class TextOptions:
    """How text becomes a model's input."""

    dtype: str
    seq_len: int | None  # None is `USUAL_LENGTH`, or the model's limit if that is lower
    max_tokens: int | None
    skip_first: int
    field: str
    skip_tokens: tuple[str, ...] = ()
    target_field: str | None = None
    prompt: str | None = None
    lower_case: bool = False
    subfolder: str = ""  # of the model, that holds its transformer
    labelling: Labelling | None = None


class Sample(NamedTuple):
    """One sequence, and what an encoder-decoder's decoder is to make of it."""

    ids: list[int]
    target: Sequence[int] = ()
    document: Document | None = None
    words: Sequence[int] = ()  # of a list of words: the one that each token begins, or −1


class Batches:
    """A corpus in batches of about `_BATCH_TOKENS` tokens, in sequences of at most `length`.

    A long document is cut into several, unless it has a target, or one label for all of it.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        tokenizer: Any,
        options: TextOptions,
        length: int,
        skipped: Sequence[int] = (),
    ) -> None:
        self._paths, self._tokenizer, self._options = paths, tokenizer, options
        self._skipped = frozenset(skipped)
        self._length, self._prompt = length, options.prompt or ""
        self.truncated = self.tokenless = self.lost_words = 0  # in the latest reading, so far
        self.blanks = Blanks()
        check_text("the prompt", self._prompt)
        (ids, special, _), (prompted, *_) = self._encode(["a", self._cased(self._prompt)])
        self._opening = ids[: special.index(0)] if 0 in special else []  # such as BOS
        self._prompted = prompted if self._prompt else []
        if len(self._prompted) >= length:
            raise InputError(f"the prompt leaves no room in {length} tokens; raise --seq-len")

    def __iter__(self) -> Iterator[list[Sample]]:
        samples = self.samples()

        def read() -> list[Sample]:
            return sorted(islice(samples, _SORTED_TOGETHER), key=lambda s: -len(s.ids))

        with ThreadPoolExecutor(1) as reader:  # it tokenises while the model runs
            ahead = reader.submit(read)
            while window := ahead.result():
                ahead, target = reader.submit(read), max(len(s.target) for s in window)
                while window:
                    size = max(1, _BATCH_TOKENS // (len(window[0].ids) + target))
                    yield window[:size]
                    window = window[size:]

    def samples(self) -> Iterator[Sample]:
        """In the corpus's order, so that the token budget does not depend on the workers."""
        left = self._options.max_tokens or math.inf
        self.truncated = self.tokenless = self.lost_words = 0
        for sample in (sample for group in self._groups() for sample in self._cut(group)):
            kept = int(min(left, len(sample.ids)))
            if kept == len(sample.ids) or sample.words or not self._options.labelling:
                yield sample._replace(ids=sample.ids[:kept], words=sample.words[:kept])
            if (left := left - len(sample.ids)) <= 0:
                return

    def _groups(self) -> Iterator[list[tuple[Document, str]]]:
        """Documents to tokenise in one call, each with its text as the model reads it."""
        group, size, options, self.blanks = [], 0, self._options, Blanks()
        fields = options.field, options.target_field, options.labelling
        for path in self._paths:
            for document in documents(path, *fields, self.blanks):
                group.append((document, text := self._render(document)))
                if (size := size + len(text) + len(document.target or "")) > _TOKENISED_TOGETHER:
                    yield group
                    group, size = [], 0
        yield group

    def _render(self, document: Document) -> str:
        content, where = document.content, document.where
        content = " ".join(content) if isinstance(content, list) else content
        text = self._prompt + content if isinstance(content, str) else self._chat(where, content)
        check_text(where, text)
        check_text(where, document.target or "")
        return self._cased(text)

    def _chat(self, where: str, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(f"{where} holds messages, but the model has no chat template")
        if self._prompt:
            raise InputError(f"{where} holds messages, which take no prompt; pass --prompt ''")
        try:
            text = self._tokenizer.apply_chat_template(chat.messages, chat.tools, tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            cause = first_line(error)
            raise InputError(f"{where} does not suit the chat template: {cause}") from error
        return str(text)

    def _cut(self, group: list[tuple[Document, str]]) -> Iterator[Sample]:
        """Each piece of a long document gets the model's own markers, and the prompt."""
        plain = [text for d, text in group if not isinstance(d.content, Chat)]
        texts = iter(self._encode(plain, spans=any(d.by_word for d, _ in group)))
        # A template writes its own markers.
        chats = iter(self._encode([t for d, t in group if isinstance(d.content, Chat)], False))
        targets = iter(self._encode_targets([d.target for d, _ in group if d.target]))
        for document, _ in group:
            chat = isinstance(document.content, Chat)
            ids, special, spans = next(chats if chat else texts)
            target = next(targets) if document.target else []
            if 0 not in special or (document.target and not target):
                self.tokenless += 1
                continue
            start = max(special.index(0), _shared(ids, self._opening if chat else self._prompted))
            stop = len(ids) - special[::-1].index(0)
            room = max(self._length - start - (len(ids) - stop), 1)
            firsts = range(start, stop, room)
            words = self._words(document, spans[start:stop]) if document.by_word else []
            if target or (self._options.labelling and not words):  # neither can be shared out
                self.truncated, firsts = self.truncated + (len(firsts) > 1), firsts[:1]
            for first in firsts:
                piece = ids[first : min(first + room, stop)]
                own = words[first - start : first - start + room]
                own = own and [*[-1] * start, *own, *[-1] * (len(ids) - stop)]
                whole = ids[:start] + piece + ids[stop:]
                if self._options.labelling and not words:
                    self.tokenless += self._skipped.issuperset(whole[self._options.skip_first :])
                yield Sample(whole, target, document, own)

    def _words(self, document: Document, spans: Sequence[Span]) -> list[int]:
        """For each token, the word whose characters it is the first to cover, or −1."""
        assert isinstance(document.content, list)
        begun, token, start = [-1] * len(spans), 0, len(self._cased(self._prompt))
        for number, word in enumerate(document.content):
            stop = start + len(word := self._cased(word))
            start = stop - len(word.lstrip() or word)
            while token < len(spans) and spans[token][1] <= start:
                token += 1
            if word and token < len(spans) and spans[token][0] < stop:
                begun[token], token = number, token + 1
            else:
                self.lost_words += 1
            start = stop + 1
        return begun

    def _encode(
        self, texts: list[str], markers: bool = True, *, spans: bool = False
    ) -> list[tuple[list[int], list[int], Sequence[Span]]]:
        """Each text's ids, which of them the tokenizer added and, if asked, where each lies."""
        if not texts:
            return []
        if spans and not self._tokenizer.is_fast:
            raise InputError("labels by word need a fast tokenizer, which this model lacks")
        encoded = self._tokenizer(
            texts,
            add_special_tokens=markers,
            return_special_tokens_mask=True,
            return_attention_mask=False,
            return_token_type_ids=False,
            return_offsets_mapping=spans,
            verbose=False,
        )
        places = encoded.offset_mapping if spans else [()] * len(texts)
        return list(zip(encoded.input_ids, encoded.special_tokens_mask, places, strict=True))

    def _encode_targets(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        encoded = self._tokenizer(text_target=texts, truncation=True, max_length=self._length)
        return list(encoded.input_ids)

    def _cased(self, text: str) -> str:
        return text.lower() if self._options.lower_case else text


def _shared(ids: list[int], opening: list[int]) -> int:
    """How many tokens both begin with. A prompt's last may have merged with the text's first."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ids, opening, strict=False))))
