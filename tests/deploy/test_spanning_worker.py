import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.cluster.rig import tokens
from tests.deploy.test_three_nodes import APART
from tests.model_engine.models.cases import write_case
from tests.support.models import GRANITE, downloaded, model_path


def check_on_two_hosts(folder, model):
    if os.geteuid() or not shutil.which("ip") or subprocess.run([*APART, "true"]).returncode:
        pytest.skip("making machines of network namespaces needs root, unshare and iproute2")
    answer = model().generate(torch.tensor([tokens(50)]), max_new_tokens=12, do_sample=False)
    script = ["-m", "tests.deploy.spanning_worker", folder, json.dumps(answer[0, 50:].tolist())]
    done = subprocess.run([*APART, sys.executable, *script], cwd=Path(__file__).parents[2])
    assert done.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deepseek"])
def test_ranks_on_two_hosts_give_transformers_tokens_and_fail_over_together(tmp_path, case):
    model = write_case(tmp_path, case, vocab_size=49152)
    for file in model_path().glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    check_on_two_hosts(tmp_path, lambda: model)


@pytest.mark.slow
def test_so_do_the_ranks_of_a_trained_model():
    folder, load = downloaded(GRANITE), transformers.AutoModelForCausalLM.from_pretrained
    check_on_two_hosts(folder, lambda: load(folder, dtype=torch.float32))
