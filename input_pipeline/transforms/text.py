"""Text to token ids: its UTF-8 bytes, or what a user's tokenizer gives."""

from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from input_pipeline import activity
from input_pipeline.errors import ConfigError
from input_pipeline.records import Array, Record
from input_pipeline.transforms.tokenizers import user_tokenizer


class TokenizeText(grain.transforms.Map):
    """Adds int32 ids under `out_key`, from the string under `key`."""

    def __init__(
        self,
        *,
        key: str = "text",
        out_key: str = "text_tokens",
        byte_offset: int = 0,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        max_tokens: int = 0,
        tokenizer: Any = None,
    ) -> None:
        """Sets the ids.

        Args:
            key: The key of the text.
            out_key: The key of its ids.
            byte_offset: Byte b becomes b + this.
            prefix: Ids that go before the bytes.
            suffix: Ids that go after them, and that a cut text keeps.
            max_tokens: Cuts a longer text between characters, and counts it. 0 is no limit.
            tokenizer: Yours, whose ids are then the whole result.
        """
        self._key, self._out_key, self._offset = key, out_key, byte_offset
        self._prefix, self._suffix, self._max_tokens = list(prefix), list(suffix), max_tokens
        self._tokenizer = user_tokenizer(tokenizer)
        if 0 < max_tokens <= len(prefix) + len(suffix):
            raise ConfigError(f"max_tokens={max_tokens} leaves no room for text. Raise it.")

    def map(self, record: Record) -> Record:
        return {**record, self._out_key: self.ids(record[self._key])}

    def ids(self, text: str) -> Array:
        """Returns the ids of one text."""
        if self._tokenizer:
            return self._cut_ids(self._tokenizer(text))
        data, first = text.encode(errors="replace"), len(self._prefix)
        room = self._max_tokens - first - len(self._suffix)
        if self._max_tokens and len(data) > room:
            activity.count("cut_texts")
            data = data[:room].decode(errors="ignore").encode()
        if not (first or self._suffix):
            ids = np.frombuffer(data, np.uint8).astype(np.int32)
            return ids + np.int32(self._offset) if self._offset else ids
        ids = np.empty(first + len(data) + len(self._suffix), np.int32)
        np.add(np.frombuffer(data, np.uint8), np.int32(self._offset), ids[first:][: len(data)])
        ids[:first], ids[first + len(data) :] = self._prefix, self._suffix
        return ids

    def _cut_ids(self, ids: Array) -> Array:
        if not 0 < self._max_tokens < len(ids):
            return ids
        activity.count("cut_texts")
        kept = self._suffix if ids[len(ids) - len(self._suffix) :].tolist() == self._suffix else []
        return np.append(ids[: self._max_tokens - len(kept)], np.array(kept, np.int32))
