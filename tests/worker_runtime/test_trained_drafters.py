"""Trained drafters on real workers behind a real router, with the features that they must suit."""

import re
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvrelay.client.outputs import joined
from relay_protocol.errors import InvalidRequestError
from tests.cluster.rig import rigged
from tests.model_engine.tiny import random_tokens
from tests.support.adapters import checked, write_adapter
from tests.support.drafters import DFlashReference, MtpReference, assert_match, record_rounds
from tests.support.models import model_path
from tests.support.ranked import DataParallelCluster
from tests.support.threaded import ThreadedCluster, real_engine
from tests.support.vision import TinyVlm, chat_with, picture
from tests.worker_runtime.test_model_features import serve
from tests.worker_runtime.test_models import (
    PATHS,
    SETTINGS,
    VOCAB,
    assert_is_greedy_reply,
    cut_link_in_mid_reply,
)

# A random drafter is often right at this temperature, because it shares the model's noise.
HOT = {"max_tokens": 16, "temperature": 2, "seed": 1, "ignore_eos": True}
EVERY_DRAFT = {"adaptive_drafts": False, "num_drafts": 3}
WRITERS = {
    "mtp": partial(MtpReference, case="qwen3.5", vocab_size=VOCAB),
    "dflash": partial(
        DFlashReference, case="qwen3.5", drafter={"num_key_value_heads": 6}, vocab_size=VOCAB
    ),
}
slow = pytest.mark.slow


@pytest.fixture(scope="module", params=["mtp", pytest.param("dflash", marks=slow)])
def drafted(request, tmp_path_factory):
    """A hybrid model's folder, and its drafter in transformers."""
    folder = tmp_path_factory.mktemp(request.param)
    return folder, WRITERS[request.param](folder)


@pytest.fixture(scope="module")
def cluster(drafted):
    folder, reference = drafted
    with serve(
        folder, overlap=True, verify_transfers=True, **reference.settings | EVERY_DRAFT
    ) as c:
        c.rounds = watch_drafters(c)
        yield c


@pytest.fixture
def client(cluster):
    for rounds in cluster.rounds.values():
        rounds.clear()
    with cluster.client() as client:
        yield client
        client.levers(speculative=cluster.settings.worker.speculative)
    cluster.wait_until_clean()


def watch_drafters(cluster):
    name, loops = cluster.settings.worker.trained_drafter, {}
    for worker_name, worker in cluster.workers.items():
        loops[worker_name] = record_rounds(
            worker.loop.engine, worker.loop.core._args.drafters[name]
        )
    return loops


def tokens_of(*outputs):
    return [choice.token_ids for output in outputs for choice in output.choices]


def test_decode_verifies_prefills_drafts_first_and_then_drafts_from_prefills_kv(
    drafted, cluster, client, monkeypatch
):
    engine, steps = cluster.workers["decode-0"].loop.engine, []
    launch, prompt = engine.launch, random_tokens(70)
    monkeypatch.setattr(engine, "launch", lambda step: steps.append(step) or launch(step))
    output = client.generate(prompt, **HOT | PATHS["remote"])
    ((history, drafts, *_),) = cluster.rounds["prefill-0"]
    assert history == prompt + output.token_ids[:1]
    assert not steps[0].drafter_pass
    assert [row.tokens[row.start] for row in steps[0].rows[1:]] == drafts
    assert_match(drafted[1], cluster.rounds["prefill-0"] + cluster.rounds["decode-0"][:2])


def test_the_drafters_kv_is_cached_and_kept_up_while_it_is_turned_off(drafted, cluster, client):
    prompt = random_tokens(40, seed=1)
    client.levers(speculative="off")
    plain = client.generate(prompt, **HOT)
    assert not cluster.rounds["decode-0"]
    client.levers(speculative=f"prompt-lookup,{cluster.settings.worker.speculative}")
    assert client.generate(prompt, **HOT).token_ids == plain.token_ids
    cluster.rounds["decode-0"].clear()
    second = client.generate(prompt + plain.token_ids + [5, 6], **HOT | {"max_tokens": 4})
    assert second.receipt.cached_tokens == 48
    assert_match(drafted[1], cluster.rounds["decode-0"])


def test_every_draft_is_one_that_the_grammar_allows(cluster, client):
    pattern, name = "([a-c]{2}[0-9];){6}", cluster.settings.worker.speculative
    asked, prompt = {"regex": pattern, "max_tokens": 30, "temperature": 1, "seed": 2}, [1, 2, 3]
    outputs = [client.generate(prompt, **asked | pins) for pins in PATHS.values()]
    client.levers(speculative="off")
    assert tokens_of(*outputs) == tokens_of(client.generate(prompt, **asked)) * 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_path())
    rounds = cluster.rounds["prefill-0"] + cluster.rounds["decode-0"]
    assert max(len(drafts) for _, drafts, *_ in rounds) >= 3, name
    for history, drafts, *_ in rounds:
        text = tokenizer.decode(history[3:] + drafts, skip_special_tokens=True)
        assert re.fullmatch(pattern, text + ("aa0;" * 6)[len(text) :])


def test_the_lever_offers_only_the_drafter_that_was_loaded(cluster, client):
    (other,) = WRITERS.keys() - {cluster.settings.worker.speculative}
    client.levers(speculative="off")
    with pytest.raises(InvalidRequestError, match=f"started without --speculative {other}"):
        client.levers(speculative=other)
    with pytest.raises(InvalidRequestError, match=r"cannot use draft: .*--draft-model"):
        client.levers(speculative="draft")


@slow
def test_no_path_choice_preemption_or_failover_changes_a_bit(drafted):
    folder, reference = drafted
    exact = {"dtype": "bfloat16", "deterministic": True, "decode": 2, "kv_cache_dtype": "fp8"}
    prompts = [random_tokens(length, length) for length in (70, 33, 48)]
    asked = HOT | {"max_tokens": 40, "logprobs": 1, "n": 2}

    def bits(*outputs):
        return [[(x.logprob, x.top) for x in c.logprobs] for o in outputs for c in o.choices]

    with serve(folder, **exact) as cluster, cluster.client() as client:
        wanted = bits(*client.generate_batch(prompts, **asked))
    tight = {"kv_blocks": 10, "state_slots": 16, "swap_host_mib": 8, "overlap": True}
    options = exact | tight | reference.settings | EVERY_DRAFT
    with serve(folder, **options) as cluster, cluster.client() as client:
        for pins in PATHS.values():
            assert (
                bits(*client.generate_batch(prompts, decode_worker="decode-1", **asked | pins))
                == wanted
            )
        decode = cluster.view().workers[2]
        assert decode.preemptions and decode.restored and 0 < decode.accepted < decode.drafted
        cut_link_in_mid_reply(cluster.workers["decode-0"], len(prompts[0]))
        moved = joined(list(client.stream(prompts[0], decode_worker="decode-0", **asked)))
        assert moved.receipt.migrations == 1 and bits(moved) == wanted[:2]


@slow
@pytest.mark.parametrize(
    ("write", "case", "shape"),
    [
        (
            MtpReference,
            "deepseek",
            {"prefill_tp": 2, "decode_dp": 2, "enable_expert_parallel": True},
        ),
        (MtpReference, "glm", {"decode_tp": 2}),
        (DFlashReference, "deepseek", {"decode_tp": 2}),
        (DFlashReference, "qwen3", {"prefill_tp": 2}),
    ],
)
def test_ranks_of_any_two_shapes_draft_as_transformers_does(tmp_path, write, case, shape):
    reference, prompt = write(tmp_path, case, vocab_size=VOCAB), random_tokens(45)
    options = SETTINGS | reference.settings | EVERY_DRAFT | {"overlap": True} | shape
    # A grammar makes the first rank put off its draws, which the other ranks must then wait for.
    asked = HOT | {"max_tokens": 8, "regex": "[a-z ]{200}", "ignore_eos": False}
    with DataParallelCluster(tmp_path, **options) as cluster, cluster.client() as client:
        rounds = watch_drafters(cluster)
        drafting = client.generate(prompt, **asked | PATHS["remote"])
        client.levers(speculative="off")
        assert client.generate(prompt, **asked).token_ids == drafting.token_ids
    assert_match(reference, rounds.pop("prefill-0"))
    assert_match(reference, [each for own in rounds.values() for each in own])


@slow
def test_a_request_with_an_adapter_gets_drafts_and_its_own_tokens(tmp_path):
    reference, prompt = (
        MtpReference(tmp_path / "model", "llama", vocab_size=VOCAB),
        random_tokens(20),
    )
    adapted = write_adapter(tmp_path / "adapter", reference.model, 0)
    asked = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "model": "adapter"}
    with serve(tmp_path / "model", **reference.settings | EVERY_DRAFT) as cluster:
        cluster.router.serve_adapters(checked(tmp_path / "adapter", tmp_path / "model"))
        with cluster.client() as client:
            assert_is_greedy_reply(adapted, prompt, client.generate(prompt, **asked))
        assert cluster.view().workers[1].drafted


@slow
def test_a_prompt_with_images_gets_drafts_and_its_own_tokens(tmp_path):
    vlm, file = TinyVlm(tmp_path, "qwen3_5"), tmp_path / "model.safetensors"
    weights, size = load_file(file), vlm.model.config.text_config.hidden_size
    layer = next(x for x in weights if "self_attn.q_norm" in x).removesuffix(
        "self_attn.q_norm.weight"
    )
    own = {x.removeprefix(layer): weights[x].clone() for x in weights if x.startswith(layer)}
    added = {f"layers.0.{name}": x for name, x in own.items()} | {
        "fc.weight": torch.eye(size, 2 * size)
    }
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        added[f"{norm}.weight"] = torch.zeros(size)
    file.unlink()
    save_file(weights | {f"mtp.{name}": x for name, x in added.items()}, file)
    parts, options = ("See", picture(1), "this."), SETTINGS | EVERY_DRAFT | {"speculative": "mtp"}
    with (
        ThreadedCluster(real_engine, path=tmp_path, **options) as cluster,
        cluster.client() as client,
    ):
        rounds = watch_drafters(cluster)
        output = client.generate(chat_with(*parts), max_tokens=8, temperature=0, **PATHS["remote"])
    assert output.token_ids == vlm.greedy(*parts)[0]
    assert all(own and all(each.logits.isfinite().all() for each in own) for own in rounds.values())


@slow
def test_on_ray_a_rollout_loads_the_drafter_even_while_it_is_turned_off(tmp_path):
    reference, prompt = DFlashReference(tmp_path, "qwen3", vocab_size=VOCAB), random_tokens(40)
    shutil.copy(model_path() / "tokenizer.json", tmp_path)
    options = reference.settings | EVERY_DRAFT | {"prefill": 0, "kv_blocks": 32}
    with rigged("cma", model=str(tmp_path), **options) as rig:
        client = rig.client
        client.levers(speculative="off")
        plain = client.generate(prompt, **HOT)
        client.rollout(tmp_path)
        assert client.levers().speculative == "off"
        client.levers(speculative="dflash")
        assert client.generate(prompt, **HOT).token_ids == plain.token_ids
        assert client.cluster().workers[0].accepted
