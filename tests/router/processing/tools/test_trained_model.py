"""Models that were trained to call functions. SmolLM2 is taught a syntax, and Granite has one."""

import json

import openai
import pytest

from tests.support.models import GRANITE, downloaded
from tests.support.threaded import ThreadedCluster, real_engine

SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get a city's weather", "parameters": PARAMETERS}


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOL, GRANITE])
@pytest.mark.timeout(900)
def test_it_calls_a_tool_and_then_answers_in_a_sentence(model):
    settings = {"model": model, "prefill": 0, "kv_blocks": 64}
    with (
        ThreadedCluster(real_engine, path=downloaded(model), **settings) as cluster,
        openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="none") as client,
    ):

        def ask(*messages, strict=False):
            tools = [{"type": "function", "function": WEATHER | {"strict": strict}}]
            return client.chat.completions.create(
                model=model, messages=messages, tools=tools, temperature=0, max_tokens=48
            ).choices[0]

        question = {"role": "user", "content": "What is the weather in Paris?"}
        calling = ask(question)
        assert calling.finish_reason == "tool_calls", calling
        [call] = calling.message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        assert ask(question, strict=True).message.tool_calls[0].function == call.function
        weather = json.dumps({"temperature": 18, "sky": "cloudy"})
        result = {"role": "tool", "tool_call_id": call.id, "content": weather}
        answer = ask(question, calling.message, result)
    text = answer.message.content
    assert answer.finish_reason == "stop" and "18" in text and "Paris" in text, answer
    assert not set("<>{}") & set(text)
