"""Fits a next-token layer to a Llama model's recorded chats, and saves the model with that layer.

    python -m benchmarks.worker.mtp_head.fit CHATS OUTPUT [--model MODEL] [--epochs N]

The layer is stored as DeepSeek-V3 stores its own. It learns the model's whole next distribution,
which teaches far more than the one sampled token, and the model's next hidden state, which a chain
feeds back. A pass must cost little beside so small a model, so the layer's head has only the
commonest tokens, and its matrices are saved in int8. The model's own weights stay as they are.
"""

import argparse
import json
import random
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama

from benchmarks.worker.mtp_head.record import MODEL
from model_engine.loader.checkpoint import locate

CHATS_A_STEP, HELD_OUT = 12, 48
LEARNING_RATE, WEIGHT_DECAY = 3e-3, 0.05
STATE_LOSS_WEIGHT = 3.0
ALWAYS_SCORED = 2048  # To save time, a step scores only these commonest tokens and its own.

INT8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"layer": {"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}},
}

Chat = tuple[Tensor, Tensor, int]  # its tokens, their hidden states, and where its reply starts


class Batch(NamedTuple):
    """The layer reads a token's hidden state and the next token, and predicts the next state."""

    hidden: Tensor  # [chat, position, hidden]
    following: Tensor
    in_reply: Tensor
    wanted: Tensor  # [position in a reply, hidden]

    @classmethod
    def of(cls, chats: list[Chat]) -> "Batch":
        hidden = pad_sequence([states for _, states, _ in chats], batch_first=True)
        tokens = pad_sequence([tokens for tokens, _, _ in chats], batch_first=True)
        spans = torch.tensor([(start, len(states)) for _, states, start in chats])
        positions = torch.arange(1, hidden.shape[1])
        in_reply = (spans[:, :1] <= positions) & (positions < spans[:, 1:])
        return cls(hidden[:, :-1], tokens[:, 1:], in_reply, hidden[:, 1:][in_reply])


class NextTokenLayer(llama.LlamaDecoderLayer):
    def __init__(self, model: Any, vocabulary: Tensor) -> None:
        super().__init__(model.config, 0)
        size, eps = model.config.hidden_size, model.config.rms_norm_eps
        self.enorm, self.hnorm, self.norm = (nn.RMSNorm(size, eps) for _ in range(3))
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.norm.weight.data.copy_(model.model.norm.weight)
        self.vocabulary, self._head = vocabulary, model.lm_head.weight.bfloat16()
        self._embeddings, self._rope = model.model.embed_tokens.weight.data, model.model.rotary_emb

    def score(self, batch: Batch, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The loss over the candidates `tokens`, and the layer's logits for them."""
        parts = self.enorm(self._embeddings[batch.following]), self.hnorm(batch.hidden.float())
        x = self.eh_proj(torch.cat(parts, dim=2)).float()
        x = self(x, position_embeddings=self._rope(x, torch.arange(x.shape[1])[None]))
        predicted, wanted = self.norm(x[batch.in_reply]), batch.wanted
        head = self._head[tokens]
        ours, theirs = F.linear(predicted, head), F.linear(wanted, head)
        state_loss = F.mse_loss(predicted, wanted.float()) / wanted.float().square().mean()
        token_loss = -(theirs.softmax(1) * ours.log_softmax(1)).sum() / len(ours)
        return token_loss + STATE_LOSS_WEIGHT * state_loss, ours

    @torch.no_grad()
    def agreement(self, chats: list[Chat]) -> float:
        """How often its likeliest token is the one that the model finds likeliest."""
        hits = []
        for batch in (Batch.of([chat]) for chat in chats):
            with torch.autocast("cpu", torch.bfloat16):
                ours = self.vocabulary[self.score(batch, self.vocabulary)[1].argmax(1)]
            hits.append(ours == F.linear(batch.wanted, self._head).argmax(1))
        return torch.cat(hits).float().mean().item()

    def tensors(self) -> dict[str, Tensor]:
        named = {name: x.bfloat16() for name, x in self.state_dict().items()}
        named["shared_head.norm.weight"] = named.pop("norm.weight")
        tokens = self.vocabulary.sort().values
        offsets = tokens - torch.arange(len(tokens))
        return named | {"shared_head.head.weight": self._head[tokens], "d2t": offsets}


def commonest(chats: list[Chat], vocab_size: int, count: int) -> Tensor:
    """A tokenizer gives its commoner tokens lower ids, so that settles ties."""
    seen = torch.cat([tokens.unique() for tokens, _, _ in chats]).bincount(minlength=vocab_size)
    return seen.argsort(descending=True, stable=True)[:count]


def fit(layer: NextTokenLayer, chats: list[Chat], epochs: int) -> None:
    held_out, chats = chats[:HELD_OUT], chats[HELD_OUT:]
    matrices = [x for x in layer.parameters() if x.dim() == 2]
    gains = [x for x in layer.parameters() if x.dim() == 1]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(gains),
    ]
    starts, began = range(0, len(chats) - CHATS_A_STEP, CHATS_A_STEP), time.monotonic()
    for epoch in range(epochs):
        random.shuffle(chats)
        for step, start in enumerate(starts, epoch * len(starts)):
            batch = Batch.of(chats[start : start + CHATS_A_STEP])
            tokens = torch.cat([layer.vocabulary[:ALWAYS_SCORED], batch.following.flatten()])
            with torch.autocast("cpu", torch.bfloat16):
                loss, _ = layer.score(batch, tokens.unique())
            torch.autograd.backward(loss)
            warmth, left = min(1, (step + 1) / 20), 1 - step / (epochs * len(starts))
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * warmth * left
                optimizer.step()
                optimizer.zero_grad()
        agreement, seconds = layer.agreement(held_out), time.monotonic() - began
        print(f"{seconds:.0f} s: {agreement:.1%} of held-out tokens agree", flush=True)


def in_int8(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    quantized: dict[str, Tensor] = {}
    for name, x in tensors.items():
        if x.dim() == 2:
            scales = x.float().abs().amax(1, keepdim=True) / 127
            quantized |= {name: (x / scales).round().to(torch.int8), f"{name}_scale": scales}
    return tensors | quantized


def save(tensors: dict[str, Tensor], source: Path, output: Path) -> None:
    shutil.copytree(source, output, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    config |= {"num_nextn_predict_layers": 1, "draft_vocab_size": len(tensors["d2t"])}
    config["quantization_config"] = INT8
    (output / "config.json").write_text(json.dumps(config, indent=2))
    prefix = f"model.layers.{config['num_hidden_layers']}."
    added = {prefix + name: x.contiguous() for name, x in in_int8(tensors).items()}
    weights = load_file(source / "model.safetensors") | added
    save_file(weights, output / "model.safetensors", {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="the folder that `record` filled")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--draft-vocab-size", type=int, default=12288)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    random.seed(0)
    source = locate(args.model)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    chats = [chat for file in sorted(args.chats.glob("*.pt")) for chat in torch.load(file)]
    vocabulary = commonest(chats, model.config.vocab_size, args.draft_vocab_size)
    layer = NextTokenLayer(model, vocabulary)
    fit(layer, chats, args.epochs)
    save(layer.tensors(), source, args.output)


if __name__ == "__main__":
    main()
