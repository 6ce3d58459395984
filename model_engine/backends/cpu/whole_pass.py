"""Runs a dense decoder's forward pass as one call into C, instead of one for each operation."""

import ctypes
from typing import cast

import torch
from torch import Tensor

from model_engine.backends.cpu import library as c
from model_engine.backends.cpu.memory import Workspace
from model_engine.backends.cpu.products import PackedLinear
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.layers.attention import SelfAttention
from model_engine.layers.decoder import Decoder, DecoderLayer
from model_engine.layers.mlp import Mlp
from model_engine.lora.adapters import AdaptableLinear
from model_engine.spec import Scales
from model_engine.step import shallow_layers


def suits_whole_pass(config: EngineConfig) -> bool:
    spec = config.model
    is_plain = not spec.moes and not spec.sandwich_norms and spec.scales == Scales()
    is_plain &= not spec.recurrence and not any(x.latent or x.output_gate for x in spec.attentions)
    is_plain &= not (spec.quantization and spec.quantization.reorders_inputs)
    is_plain &= not (config.drafter and config.drafter.spec.name == "dflash")  # It taps layers.
    return is_plain and config.groups == config.collective.shard.ranks == 1


class WholePass:
    """A `CausalLM` over the weights of a decoder that was built with the C kernels.

    The hidden states that it returns last until the next step.
    """

    def __init__(self, decoder: Decoder, library: c.NativeLibrary, dtype: torch.dtype) -> None:
        self.decoder, self._dtype, spec = decoder, library.operand_dtype(dtype), decoder.spec
        self._forward, self._workspace = library.function("forward", dtype), Workspace()
        self.adapters = decoder.adapters
        layers = [_describe(layer, spec.norm_eps) for layer in decoder.layers]
        self._model = c.CModel(
            layers=(c.CLayer * len(layers))(*layers),
            final_norm=decoder.norm.data_ptr(),
            embedding=_packed(decoder.embed_tokens).matrix,
            layer_count=len(layers),
            hidden_size=spec.hidden_size,
            heads=spec.heads,
            vocab_size=spec.vocab_size,
            norm_eps=spec.norm_eps,
        )
        kept = shallow_layers(len(layers))
        self._skipped = torch.tensor([index not in kept for index in range(len(layers))])
        self._bytes_per_token = {
            "residual": layers[0].out.outputs * torch.float32.itemsize,
            "qkv": layers[0].qkv.outputs * torch.float32.itemsize,
            "normed": layers[0].qkv.inputs * self._dtype.itemsize,
            "attended": layers[0].out.inputs * self._dtype.itemsize,
            "gated": max(layer.down.inputs for layer in layers) * self._dtype.itemsize,
        }

    def forward(self, batch: ForwardBatch, pool: Tensor, states: Tensor | None = None) -> Tensor:
        if batch.images:  # Such a step is rare, and its vision tower has taken far longer.
            return self.decoder.forward(batch, pool, states)
        buffers = {
            name: self._workspace.reserve(name, batch.tokens.numel() * size)
            for name, size in self._bytes_per_token.items()
        }
        step = c.CStep(
            c.CBatch.of(batch),
            c.CKv.of(pool),
            skipped=self._skipped.data_ptr() if batch.shallow else None,
            **{name: buffer.data_ptr() for name, buffer in buffers.items()},
        )
        with self.adapters.applying(batch):
            if selected := self.adapters.selected:
                step.updates = ctypes.pointer(selected.c)
            self._forward(self._model, step)
        shape = batch.wanted.numel(), self._model.hidden_size
        strides = self._model.embedding.inputs, 1
        return buffers["normed"].view(self._dtype).as_strided(shape, strides)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden)


def _describe(layer: DecoderLayer, eps: float) -> c.CLayer:
    attention, mlp = cast(SelfAttention, layer.mixer), cast(Mlp, layer.mlp)
    products = {
        "qkv": attention.qkv_proj,
        "out": attention.o_proj,
        "gate_up": mlp.gate_up_proj,
        "down": mlp.down_proj,
    }
    sites = {
        f"{name}_site": each.site if isinstance(each, AdaptableLinear) else -1
        for name, each in products.items()
    }
    return c.CLayer(
        attention_norm=layer.mixer_norm.data_ptr(),
        mlp_norm=layer.mlp_norm.data_ptr(),
        key_scales=attention.kv_scales[0].data_ptr(),
        value_scales=attention.kv_scales[1].data_ptr(),
        rope=c.CRope.of(attention.gains, attention.rope, eps),
        softmax=c.CSoftmax.of(attention.softmax, attention.sinks),
        activation=_packed(mlp.gate_up_proj).epilogue,
        **{name: _packed(each).matrix for name, each in products.items()},
        **sites,
    )


def _packed(linear: object) -> PackedLinear:
    linear = linear.base if isinstance(linear, AdaptableLinear) else linear
    assert isinstance(linear, PackedLinear)
    return linear
