import pytest

from model_engine.cache_layout import CacheLayout
from model_engine.models.gemma import Gemma3Text
from model_engine.models.qwen import Qwen2
from model_engine.models.qwen_next import Qwen3Next

SIZES = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 32}
SIZES |= {"sliding_window": 1024, "use_sliding_window": True}


def layout(family, layers, **options):
    return CacheLayout.of(family.read(SIZES | {"num_hidden_layers": layers} | options))


@pytest.mark.parametrize(
    ("layers", "in_a_block", "window_groups"), [(26, 4, 6), (34, 5, 6), (48, 8, 5), (62, 10, 6)]
)
def test_each_size_of_gemma_has_one_full_group(layers, in_a_block, window_groups):
    found = layout(Gemma3Text, layers)
    assert (found.block_layers, found.windows) == (in_a_block, (0, *[1024] * window_groups))
    assert len(set(zip(found.tables, found.places, strict=True))) == layers


def test_a_few_window_layers_divide_the_full_ones_too():
    assert layout(Qwen2, 28, max_window_layers=23).windows == (0, 0, 0, 0, 0, 1024)


def test_a_window_that_the_context_cannot_pass_is_full_attention():
    assert layout(Gemma3Text, 12, max_position_embeddings=1024)[:2] == ((0,), 12)


def test_recurrent_layers_take_no_room_in_a_block():
    assert layout(Qwen3Next, 48)[:3] == ((0,), 12, 36)
