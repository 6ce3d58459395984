"""What quantized weights and 8-bit KV cost in accuracy, beside llama.cpp's quantized types.

    python -m benchmarks.worker.accuracy MODEL [--llama-perplexity PATH --gguf F32 Q8_0 Q4_0]

Both engines score the second half of each 512-token piece of one text, as llama-perplexity does,
and each is compared with its own float32.
"""

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.figures import print_header, print_row
from model_engine.backends.cpu.engine import cpu_engine
from model_engine.config import EngineConfig
from model_engine.loader.checkpoint import locate
from model_engine.self_check.checker import batch_of, row
from model_engine.step import RankResources
from relay_protocol.settings import WorkerSettings

PIECE = 512
THREADS = len(os.sched_getaffinity(0))
VARIANTS = {
    "bfloat16": {},
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
    "int4": {"quantization": "int4"},
    "int8 KV": {"kv_cache_dtype": "int8"},
    "fp8 KV": {"kv_cache_dtype": "fp8"},
}


@torch.inference_mode()
def logprobs(folder: Path, pieces: Tensor, **options: str) -> list[Tensor]:
    settings = WorkerSettings(**{"dtype": "bfloat16", "kv_blocks": PIECE} | options)
    engine = cpu_engine(config := EngineConfig.of(folder, settings, RankResources(threads=THREADS)))
    blocks = list(range(len(engine.pool)))
    batches = (
        batch_of(config, [row(x, 0, PIECE, blocks)], 1, config.groups) for x in pieces.tolist()
    )
    return [engine.model.logits(engine.forward(x)[PIECE // 2 : -1]).log_softmax(1) for x in batches]


def report_own(folder: Path, pieces: Tensor, variants: list[str]) -> None:
    def loss(by_piece: list[Tensor]) -> Tensor:
        pairs = zip(by_piece, pieces[:, PIECE // 2 + 1 :, None], strict=True)
        return -torch.cat([each.gather(1, following) for each, following in pairs]).mean()

    exact = logprobs(folder, pieces, dtype="float32")
    for name in variants:
        own = logprobs(folder, pieces, **VARIANTS[name])
        divergences = [(p.exp() * (p - q)).sum(1) for p, q in zip(exact, own, strict=True)]
        rise = (loss(own) - loss(exact)).expm1()
        print_row(f"kvrelay, {name}", f"{torch.cat(divergences).mean():.5f}", f"{rise:+.2%}")


def report_peer(binary: Path, ggufs: list[Path], text: str, pieces: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        command = [binary, "-f", "text", "-c", PIECE, "--chunks", pieces, "-t", THREADS]

        def run(gguf: Path, *flags: str) -> str:
            given = [*command, "-m", gguf.resolve(), "--kl-divergence-base", "exact", *flags]
            done = subprocess.run(
                list(map(str, given)), cwd=folder, capture_output=True, check=True
            )
            return (done.stdout + done.stderr).decode()

        run(ggufs[0], "-ctk", "f32", "-ctv", "f32", "-fa", "off")
        for gguf in ggufs[1:]:
            output = run(gguf, "--kl-divergence")
            [divergence] = re.findall(r"Mean +KLD: +(\S+)", output)
            [ratio] = re.findall(r"Mean PPL\(Q\)/PPL\(base\) +: +(\S+)", output)
            print_row(
                f"llama.cpp, {gguf.stem}", f"{float(divergence):.5f}", f"{float(ratio) - 1:+.2%}"
            )


def main(args: argparse.Namespace) -> None:
    folder = locate(args.model)
    # The default is the start of each topic in Python's language reference.
    text = args.text.read_text() if args.text else "".join(x[:1000] for x in topics.values())
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    pieces = torch.tensor(tokens).unfold(0, PIECE, PIECE)[: args.pieces]
    print_header("Engine", "KL divergence from float32", "Perplexity over float32's")
    report_own(folder, pieces, args.variants)
    if args.llama_perplexity:
        report_peer(args.llama_perplexity.resolve(), args.gguf, text, len(pieces))
    print(f"\n{args.model}, {len(pieces)} pieces of {PIECE} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--pieces", type=int, default=16)
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--llama-perplexity", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="+", help="float32, and then the others")
    main(parser.parse_args())
