"""Small checkpoints with trained drafters, and what transformers' candidate generators draft."""

import json
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.cache_utils import MtpCache
from transformers.generation import candidate_generator as generators

from kvrelay.diagnostics import offline
from tests.model_engine.models.cases import NATIVE, write_case
from tests.model_engine.tiny import SHAPE, VOCAB, randomize
from worker_runtime.core import WorkerCore
from worker_runtime.spec_decode.trained import trained_proposer

GREEDY_CONFIG = transformers.GenerationConfig(max_length=10_000, do_sample=False)
DRAFTER_SHAPE = {key: SHAPE[key] for key in SHAPE if key != "vocab_size"} | {"block_size": 5}


def edit_config(folder, *dropped, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: config[k] for k in config if k not in dropped})
    )


class MtpReference:
    """It writes a model that has a next-token layer, in its family's published layout."""

    def __init__(self, folder, case, **options):
        self.settings = {"speculative": "mtp"}
        given = SHAPE | NATIVE[case][1]
        count = given["num_hidden_layers"]
        # As in the published hybrids, the last layer attends. Transformers relies on that.
        kinds = sorted(given.get("layer_types", ()), reverse=True)
        longer = {"layer_types": [*kinds, "full_attention"]} if kinds else {}
        write_case(folder, case, num_hidden_layers=count + 1, **longer | options)
        edit_config(folder, num_hidden_layers=count, **{"layer_types": kinds} if kinds else {})
        weights, size = load_file(folder / "model.safetensors"), given["hidden_size"]
        layer = next(name for name in weights if f"layers.{count}." in name).split(f".{count}.")[0]
        layer = f"{layer}.{count}."
        if kinds:
            weights = {name.replace(layer, "mtp.layers.0."): x for name, x in weights.items()}
            layer, names = "mtp.", ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        else:
            edit_config(folder, "num_mtp_layers", num_nextn_predict_layers=1)
            names = "eh_proj", "enorm", "hnorm", "shared_head.norm"
        added = torch.randn(size, 2 * size) / size**0.5, *(torch.rand(3, size) + 0.5)
        weights |= {
            f"{layer}{name}.weight": x.clone() for name, x in zip(names, added, strict=True)
        }
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        self._layer = layer
        self.read(folder)

    def read(self, folder):
        self.model = model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager"
        )
        # Transformers knows where the layer is only for the published models' sizes.
        model._keys_to_ignore_on_load_unexpected = [self._layer]
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
        self._generator = generators.MTPCandidateGenerator(model, GREEDY_CONFIG, {})

    @torch.inference_mode()
    def logits(self, tokens, drafts):
        """The generator drafts once for each layer, so its layer is run again for the rest."""
        generator, head, outputs = self._generator, self._generator.mtp_model, []
        generator.mtp_cache, generator.is_main_model_prefill = MtpCache(config=head.config), True
        with head.layers[0].register_forward_hook(lambda *call: outputs.append(call[-1])):
            found = [_candidate_logits(generator, self.model, tokens)[0]]
        hidden = outputs[0][:, -1:]
        for position, token in enumerate(drafts[:-1], len(tokens)):
            at, ids = torch.tensor([[position]]), torch.tensor([[token]])
            hidden = head.forward_layer(0, hidden, at, generator.mtp_cache, input_ids=ids)
            found.append(head.shared_head(hidden)[0, 0])
        return torch.stack(found)


class DFlashReference:
    """It writes a model, and a drafter for it in `folder / "drafter"`."""

    def __init__(self, folder, case, drafter=(), z_lab=False, **options):
        self.model, self.folder = write_case(folder, case, **options), folder / "drafter"
        self.settings = {"speculative": "dflash", "draft_model": str(self.folder)}
        layers = self.model.config.num_hidden_layers
        given = DRAFTER_SHAPE | {"mask_token_id": 7, "target_layer_ids": [0, layers - 1]}
        given |= {"layer_types": ["full_attention"] * 2} | dict(drafter)
        config = transformers.MuseGlimmerAssistantConfig(**given)
        self.drafter = transformers.MuseGlimmerAssistantModel(config).eval().requires_grad_(False)
        randomize(self.drafter)
        self.drafter.save_pretrained(self.folder)
        if z_lab:
            self._rewrite_as_z_lab(options.get("vocab_size", VOCAB), layers)

    @torch.inference_mode()
    def logits(self, tokens, drafts):
        tables = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        generator = generators.DFlashTokenCandidateGenerator(self.drafter, *tables, GREEDY_CONFIG)
        return _candidate_logits(generator, self.model, tokens)[: len(drafts)]

    def _rewrite_as_z_lab(self, vocab, layers):
        config, file = self.drafter.config, self.folder / "model.safetensors"
        names = {"encoder.fc.weight": "fc.weight"}
        names["encoder.output_norm_enc.weight"] = "hidden_norm.weight"
        save_file({names.get(name, name): x for name, x in load_file(file).items()}, file)
        nested = {key: getattr(config, key) for key in ("mask_token_id", "target_layer_ids")}
        identity = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}
        sizes = {"vocab_size": vocab, "num_target_layers": layers}
        edit_config(self.folder, *nested, dflash_config=nested, **identity, **sizes)


def _candidate_logits(generator, model, tokens):
    ids = torch.tensor([tokens])
    outputs = model(ids[:, :-1], output_hidden_states=True, logits_to_keep=1)
    extras = {"position_ids": torch.arange(len(tokens))[None], "attention_mask": None}
    return generator.get_candidates(ids, extras, outputs, False, 0)[1][0]


class Round(NamedTuple):
    tokens: list[int]
    drafts: list[int]
    logits: torch.Tensor  # for each draft
    confidences: tuple[float, ...]


def record_rounds(engine, proposer):
    """Returns a list that gains a `Round` for each sequence that the proposer drafts for."""
    rounds, seen, compute, propose = [], {}, engine.drafter.guess, proposer.propose_while

    def guess(rows, number):
        found = compute(rows, number)
        logits = found.by_token(engine.drafter.spec.vocab_size)
        seen.update({(id(r.blocks), r.stop): x.clone() for r, x in zip(rows, logits, strict=True)})
        return found

    def proposing(widths, choose):
        drafts = propose(widths, choose)
        assert drafts.keys() == widths.keys(), "a pass failed"
        for seq, (tokens, _, confidences) in drafts.items():
            own = [seen[id(seq.table.blocks), len(seq.tokens) + at] for at in range(len(tokens))]
            rounds.append(Round(list(seq.tokens), tokens, torch.stack(own), confidences))
        return drafts

    engine.drafter.guess, proposer.propose_while = guess, proposing
    return rounds


def assert_match(reference, rounds, atol=1e-3):
    assert rounds
    for tokens, drafts, logits, confidences in rounds:
        assert confidences == pytest.approx(logits.softmax(1).amax(1).tolist(), rel=1e-3)
        torch.testing.assert_close(logits, reference.logits(tokens, drafts), atol=atol, rtol=0)


def serve_offline(engine, settings, requests):
    """Serve on a decode worker's overlapped loop. Returns the replies and the drafter's rounds."""
    proposer = trained_proposer(engine, engine.drafter)
    rounds = record_rounds(engine, proposer)
    core = partial(WorkerCore, drafters={engine.drafter.name: proposer})
    with patch.object(offline, "WorkerCore", core):
        return offline.serve(engine, settings, requests).tokens, rounds
