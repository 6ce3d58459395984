"""A model's tokenizer and chat template."""

import os
from pathlib import Path

from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from guided_decoding import harmony
from guided_decoding.vocabulary import Vocabulary
from relay_protocol.errors import SettingsError
from relay_protocol.options import Chat
from router.processing.text.template import ChatTemplate
from router.processing.text.turn_cache import MAX_TEXT, TurnCache, splits_exactly
from router.processing.tools.formats import HARMONY

_CUT_SLACK = 256  # Cutting a text in mid-word adds far fewer tokens than this.


class Tokenizer:
    """This loads tokenizer.json directly, because `AutoTokenizer` would import torch."""

    def __init__(self, folder: Path, vocab_size: int, tool_format: str = "auto") -> None:
        if not (folder / "tokenizer.json").is_file():
            raise SettingsError(f"{folder} has no tokenizer: tokenizer.json is missing")
        # Each call encodes one text, so a pool of threads would only add a hand-over.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            self._loaded = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # The Rust library raises a plain Exception.
            raise SettingsError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._backend = self._loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend, vocab_size)
        eos = self._loaded.eos_token  # Chat templates end their turns with it.
        self._turns = TurnCache(self._backend, eos) if splits_exactly(self._backend, eos) else None
        self._template = ChatTemplate(self._loaded, tool_format, self.vocabulary.added)
        self.tool_format = self._template.tool_format
        self.end_tokens: list[int] = [] if eos is None else [self._loaded.eos_token_id]
        if self.tool_format is HARMONY:
            self.end_tokens += _harmony_end_tokens(self.vocabulary)

    def encode(
        self, prompt: str | Chat, limit: int, add_special: bool | None, cache_salt: str = ""
    ) -> list[int] | None:
        """The prompt's tokens, or None if it has more than `limit`.

        Time and memory depend on `limit`, however long the text is.
        """
        if add_special is None:
            add_special = isinstance(prompt, str)  # A chat template writes its own BOS.
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        cut = (4 if text.isascii() else 1) * (limit + _CUT_SLACK)  # A character may be four tokens.
        while cut < len(text):
            if len(self._encode(text[:cut], add_special)) > limit + _CUT_SLACK:
                return None
            cut *= 2
        if self._turns and not add_special and len(text) <= MAX_TEXT:
            tokens = self._turns.encode(text, cache_salt)
            return tokens if len(tokens) <= limit else None
        encoded = self._encode(text, add_special)
        return encoded.ids if len(encoded) <= limit else None

    def render(self, chat: Chat) -> str:
        return self._template.render(chat)

    def _encode(self, text: str, add_special: bool) -> Encoding:
        """The caller can check the length before it lists the ids, which holds the GIL."""
        # Unlike `encode`, this releases the GIL and computes no offsets.
        encoding: Encoding
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special)
        return encoding


def _harmony_end_tokens(vocabulary: Vocabulary) -> list[int]:
    if missing := [tag for tag in harmony.TAGS if tag not in vocabulary.added]:
        raise SettingsError(f"--tool-format harmony needs a tokenizer that has {missing[0]}")
    return [vocabulary.added[harmony.RETURN], vocabulary.added[harmony.CALL]]
