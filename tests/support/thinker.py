"""A tiny random model whose tokenizer has the tags of thinking and of every tool format."""

import json

from tests.model_engine.tiny import write_model
from tests.support.models import model_path

_TAGS = {"<think>": False, "</think>": False, "<tool_call>": False, "</tool_call>": False}
_TAGS |= {"[TOOL_CALLS]": True, "<|python_tag|>": True}  # whether each is special
_TAGS |= {"[CALL_ID]": True, "[ARGS]": True}
OPEN, CLOSE = 49152, 49153
VOCAB = 49160
_TEMPLATE = """
{%- if tools %}TOOLS {{ tools | tojson }} {% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}
    {%- for call in m.tool_calls or [] %}CALL {{ call.id }} {{ call.function | tojson }}{% endfor %}
    {%- if m.tool_call_id %} FOR {{ m.tool_call_id }}{% endif %}<|im_end|>
{%- endfor %}<|im_start|>assistant
{% if enable_thinking is true %}<think>
{% elif enable_thinking is false %}<think></think>{% endif %}"""


def write_thinker(folder):
    write_model(folder, vocab_size=VOCAB, max_position_embeddings=2048, num_hidden_layers=6)
    tokenizer = json.loads((model_path() / "tokenizer.json").read_text())
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for number, (tag, special) in enumerate(_TAGS.items(), OPEN):
        tokenizer["added_tokens"].append(
            {"id": number, "content": tag, "special": special, **plain}
        )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"eos_token": "<|im_end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
