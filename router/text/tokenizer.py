"""A model's tokenizer and chat template."""

import inspect
import os
import re
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from relay_protocol.errors import InvalidRequestError, SettingsError
from relay_protocol.options import Chat
from router.text.words import Words, splits_at_spaces
from router.tools.formats import FORMATS, LLAMA3, MISTRAL, MISTRAL_ARGS, ToolChat, format_of
from router.tools.prompts import one_call_a_turn, spelled_out, with_short_ids
from steering.vocabulary import Vocabulary

# Template variables share a namespace with the arguments of the call that renders them.
_RESERVED = {
    *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
    "conversations",
    "messages",
}
_CUT_SLACK = 256  # far more tokens than cutting a text in mid-word can add
_MOST_BY_WORD = 2**13  # characters: going word by word holds the GIL, and the library does not


class Tokenizer:
    """Follows tokenizer.json to the letter. `AutoTokenizer` would import torch."""

    def __init__(self, folder: Path, vocab_size: int, tool_format: str = "auto") -> None:
        if not (folder / "tokenizer.json").is_file():
            raise SettingsError(f"{folder} has no tokenizer: tokenizer.json is missing")
        # Each call encodes one text, so a pool of threads would only add a hand-over.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            self._loaded = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # the Rust library raises plain Exception
            raise SettingsError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._backend = self._loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend, vocab_size)
        self._words = Words(self._backend) if splits_at_spaces(self._backend) else None
        self._adds_tokens = self._backend.num_special_tokens_to_add(is_pair=False) > 0
        self.eos_token_id: int | None = self._loaded.eos_token_id
        templates = str(self._loaded.chat_template)  # a model may have several, by name
        self._knows_tools = re.search(r"\btools\b", templates) is not None
        self.tool_format = FORMATS.get(tool_format) or format_of(templates)

    def encode(self, prompt: str | Chat, most: int, add_special: bool | None) -> list[int] | None:
        """The prompt's tokens, or None if its beginning alone has more than `most`.

        So time and memory follow `most`, however long the text is.
        """
        if add_special is None:
            add_special = isinstance(prompt, str)  # a chat template writes its own BOS
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        cut = 4 * (most + _CUT_SLACK)
        while cut < len(text):
            if len(self._encode(text[:cut], add_special)) > most + _CUT_SLACK:
                return None
            cut *= 2
        return self._encode(text, add_special)

    def render(self, chat: Chat) -> str:
        if not self._loaded.chat_template:
            raise InvalidRequestError("this model has no chat template: send text", "messages")
        if reserved := _RESERVED & chat.template_kwargs.keys():
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs"
            )
        messages, tools = chat.messages, None
        if isinstance(chat, ToolChat) and not self._knows_tools:
            messages = spelled_out(messages, chat.offered)
        elif isinstance(chat, ToolChat):
            if self.tool_format in (MISTRAL, MISTRAL_ARGS):
                messages = with_short_ids(messages)
            elif self.tool_format is LLAMA3:
                messages = one_call_a_turn(messages)
            tools = [tool.given for tool in chat.offered] or None
        try:
            text = self._loaded.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not (
                    chat.continue_final_message or chat.add_generation_prompt is False
                ),
                continue_final_message=chat.continue_final_message,
                **chat.template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequestError(
                f"the model's chat template refused these messages: {error!s:.300}", "messages"
            ) from error
        assert isinstance(text, str)
        return text

    def _encode(self, text: str, add_special: bool) -> list[int]:
        by_word = len(text) <= _MOST_BY_WORD and not (add_special and self._adds_tokens)
        if by_word and self._words is not None:
            return self._words.encode(text)
        # Unlike `encode`, this releases the GIL and computes no offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special)
        tokens: list[int] = encoding.ids
        return tokens
