"""What transformers makes of the real model, in float32."""

from functools import cache

import torch
import transformers

from tests.support.models import model_path

_TOPICS = (
    "the water cycle, volcanoes, how bees make honey, the Roman roads, prime numbers, tides,"
    " sourdough bread, chess openings, the printing press, black holes, rust on iron, sleep,"
    " glaciers, vaccines, the compass, jazz, deserts, rainbows, wool, lighthouses"
)


@cache
def _tokenizer():
    return transformers.AutoTokenizer.from_pretrained(model_path())


@cache
def _model():
    return transformers.AutoModelForCausalLM.from_pretrained(model_path(), dtype=torch.float32)


def prompt(length, topic=0):
    """`length` tokens of prose. Prompts on different topics differ within their first block."""
    name = _TOPICS.split(", ")[topic]
    text = (
        f"On {name}. Few subjects reward a patient reader as well as {name}, which people have"
        " studied for centuries. A good place to begin is with what can be seen every day, and"
        " then to ask why it should be so. "
    )
    return _tokenizer().encode(text * (length // 30 + 1))[:length]


def greedy(tokens, count):
    return list(_greedy(tuple(tokens), count))


@cache
def _greedy(tokens, count):
    inputs = torch.tensor([tokens])
    output = _model().generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, do_sample=False
    )
    return output[0, len(tokens) :].tolist()
