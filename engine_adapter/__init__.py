"""Workers whose engine is another program: vLLM, or any OpenAI-compatible server."""
