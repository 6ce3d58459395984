"""What an adapter knows before it has reached its engine."""

import os
from pathlib import Path

from guided_decoding.backend import load_grammar_backend
from model_engine.loader.summary import ModelSummary
from relay_protocol.messages import Endpoint, Hello, KvFormat
from relay_protocol.settings import Settings, StepLimits
from relay_protocol.views import Capabilities, Machine, Role


class AdapterConfig:
    def __init__(
        self,
        name: str,
        incarnation: str,
        role: Role,
        machine: Machine,
        settings: Settings,
        folder: Path,
    ) -> None:
        """`folder` has the model's config and tokenizer, and need not have its weights."""
        self.name, self.incarnation, self.role, self.machine = name, incarnation, role, machine
        self.settings, self.folder = settings, folder
        self.model = ModelSummary.load(folder)
        self.grammars = load_grammar_backend(folder, self.model.vocab_size)

    def kv_format(self, revision: str, dtype: str, layout: str) -> KvFormat:
        size = self.settings.worker.block_size
        return KvFormat(revision, dtype, size, layout, size * self.model.kv_bytes_per_token(dtype))

    def hello(
        self,
        capabilities: Capabilities,
        kv_format: KvFormat,
        device: str,
        blocks: int,
        max_context: int,
        limits: StepLimits,
        ranks: int = 1,
    ) -> Hello:
        return Hello(
            worker=self.name,
            incarnation=self.incarnation,
            role=self.role,
            pid=os.getpid(),
            device=device,
            blocks=blocks,
            max_context=min(max_context, self.settings.worker.max_model_len or max_context),
            limits=limits,
            format=kv_format,
            endpoint=Endpoint(self.incarnation, blocks),
            machine=self.machine,
            capabilities=capabilities,
            ranks=ranks,
        )
