"""The few facts about a model that the router and other engines' adapters need.

Unlike `load_spec`, this reads the config.json of any architecture.
"""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from relay_protocol.errors import SettingsError
from relay_protocol.settings import Count

_OLDER_NAMES = {
    "n_positions": "max_position_embeddings",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "torch_dtype": "dtype",
}
_GEMMA_3 = {"vocab_size": 262_208, "max_position_embeddings": 131_072}


class ModelSummary(Struct, frozen=True):
    """The fields have transformers' names. Only the vocabulary's size has to be exact."""

    vocab_size: Count
    max_position_embeddings: Count = 2048
    num_hidden_layers: Count = 1
    num_attention_heads: Count = 1
    hidden_size: Count = 1
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    kv_lora_rank: Count | None = None  # the size of a token's KV, under latent attention
    dtype: str = "float32"

    @classmethod
    def load(cls, path: Path) -> "ModelSummary":
        """Read the config.json in the folder `path`. A multimodal model gives its text part."""
        source = path / "config.json"
        try:
            raw = msgspec.json.decode(source.read_bytes(), type=dict[str, Any])
            raw |= msgspec.convert(raw.get("text_config") or {}, dict[str, Any])
            given = {_OLDER_NAMES.get(key, key): v for key, v in raw.items() if v is not None}
            if given.get("model_type") in ("gemma3", "gemma3_text"):  # Google's files omit these.
                given = _GEMMA_3 | given
            return msgspec.convert(given, cls)
        except (OSError, RecursionError, msgspec.DecodeError) as error:
            raise SettingsError(f"{source}: {error}") from error

    def kv_bytes_per_token(self, dtype: str) -> int:
        """An estimate, which takes every layer to keep every token."""
        heads = self.num_key_value_heads or self.num_attention_heads
        head_dim = self.head_dim or max(1, self.hidden_size // self.num_attention_heads)
        per_layer = self.kv_lora_rank or 2 * heads * head_dim
        return self.num_hidden_layers * per_layer * (4 if dtype == "float32" else 2)
