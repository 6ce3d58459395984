"""Stands where `--engine-python` points. It either fronts a real vLLM, or replays a recording.

Its first argument is a folder, through which a test sets it up and holds back what passes:

    setup.json       {"python": a real vLLM's Python or null, "version", "recording", "records"}
    hold-tokens      the next stream stops for good after this many tokens
    hold-pull        the next pull waits until this file is removed, and meanwhile `held` exists
    late-reply.json  the answer to that pull, written even if the adapter has gone away
"""

import asyncio
import hashlib
import json
import os
import socket
import subprocess
import sys
import uuid
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
import msgspec
import zmq.asyncio
from aiohttp import web

KEPT_METRICS = ("vllm:cache_config_info", "vllm:kv_cache_usage", "vllm:nixl_bytes_transferred_sum")
KEPT_METRICS += ("vllm:nixl_xfer_time_seconds_sum", "vllm:num_preemptions_total")
KEPT_METRICS += ("vllm:nixl_num_failed_transfers_total",)
UNRECORDED_LENGTH = 900  # Prompts this long only overwrite a pool, and a replay has no pool.
TRIAL_TOKENS = 4  # The adapter times random prompts, with no salt and this many tokens.


def request_key(path, body):
    """All of a request that can change the answer. Of the salt, that is only the epoch."""
    if body is None:
        return {"path": path}
    if "cache_salt" not in body and body["max_tokens"] == TRIAL_TOKENS:
        return {"path": path, "trial": True}
    key = body | {"path": path, "cache_salt": body.get("cache_salt", "").partition("-")[0]}
    if not body["temperature"]:
        del key["seed"]
    if grammar := body.get("structured_outputs"):
        key["structured_outputs"] = hashlib.sha256(json.dumps(grammar).encode()).hexdigest()[:16]
    return key


def tokens_in(event):
    data = event.removeprefix("data: ")
    choices = json.loads(data).get("choices") if data.startswith("{") else None
    return choices[0]["token_ids"] if choices else []


class RealVllm:
    def __init__(self, setup, arguments, publish):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.publish = f"http://127.0.0.1:{port}", publish
        events = json.loads(flag(arguments, "--kv-events-config"))
        self.endpoint = events["endpoint"] = events["endpoint"] + "-real"
        changes = ["--port", str(port), "--kv-events-config", json.dumps(events)]
        self.process = subprocess.Popen([setup["python"], *arguments, *changes])
        self.recording = Path(setup["recording"]) if setup["records"] else None
        self.latest = None  # KV events belong to the completion that began last.

    async def start(self):
        key = {"Authorization": f"Bearer {os.environ['VLLM_API_KEY']}"}
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.session = aiohttp.ClientSession(self.url, headers=key, connector=connector)
        self.forwarding = asyncio.create_task(self.forward_events())

    async def forward_events(self):
        events = zmq.asyncio.Context().socket(zmq.SUB)
        events.subscribe(b"")
        events.connect(self.endpoint)
        while self.process.poll() is None:
            if await events.poll(100):
                batch = msgspec.msgpack.decode((await events.recv_multipart())[2])
                if self.latest:
                    self.record({"events_of": self.latest, "batch": batch})
                await self.publish(batch)
        os._exit(1)

    async def answer(self, path, body, key, repeat):
        """Yield the status, and then each line."""
        exchange = {"id": uuid.uuid4().hex[:8], "request": key, "repeat": repeat, "lines": []}
        is_kept = len(body["prompt"]) < UNRECORDED_LENGTH if body else not repeat
        if body:
            self.latest, exchange["salt"] = is_kept and exchange["id"], body.get("cache_salt")
        async with self.session.request("POST" if body else "GET", path, json=body) as response:
            try:
                exchange["status"] = response.status
                yield response.status
                async for data in response.content:
                    line = data.decode().strip()
                    if line and (path != "/metrics" or line.startswith(KEPT_METRICS)):
                        exchange["lines"].append(line)
                        yield line
            finally:
                if is_kept:
                    self.record(exchange)

    def record(self, entry):
        if self.recording:
            line = json.dumps(entry, separators=(",", ":"))
            with self.recording.open("a") as file:
                print(line.replace(os.environ.get("HF_HOME", "~"), "~"), file=file)


class RecordedVllm:
    def __init__(self, setup, publish):
        self.publish = publish
        self.exchanges, self.batches = defaultdict(dict), defaultdict(list)
        for entry in map(json.loads, Path(setup["recording"]).read_text().splitlines()):
            if "batch" in entry:
                self.batches[entry["events_of"]].append(entry["batch"])
            else:
                repeats = self.exchanges[json.dumps(entry["request"], sort_keys=True)]
                if len(entry["lines"]) >= len(repeats.get(entry["repeat"], entry)["lines"]):
                    repeats[entry["repeat"]] = entry

    async def start(self):
        pass

    async def answer(self, path, body, key, repeat):
        if not (repeats := self.exchanges.get(json.dumps(key, sort_keys=True))):
            yield 400
            yield json.dumps({"error": f"record again, as this was not recorded: {key}"})
            return
        exchange = repeats.get(repeat) or repeats[max(repeats)]
        for batch in self.batches[exchange["id"]] if exchange.get("salt") else ():
            salted = json.dumps(batch).replace(exchange["salt"], body["cache_salt"])
            await self.publish(json.loads(salted))
        yield exchange["status"]
        for line in exchange["lines"]:
            await asyncio.sleep(0.002)
            yield line


class StandIn:
    def __init__(self, folder, setup, arguments):
        self.folder, self.repeats, self.sequence = folder, Counter(), 0
        self.role = json.loads(flag(arguments, "--kv-transfer-config"))["kv_role"]
        self.events = zmq.asyncio.Context().socket(zmq.PUB)
        self.events.bind(json.loads(flag(arguments, "--kv-events-config"))["endpoint"])
        if setup["python"]:
            self.vllm = RealVllm(setup, arguments, self.publish)
        else:
            self.vllm = RecordedVllm(setup, self.publish)

    async def publish(self, batch):
        frames = b"", self.sequence.to_bytes(8), msgspec.msgpack.encode(batch)
        self.sequence += 1
        await self.events.send_multipart(frames)

    async def handle(self, request):
        assert request.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        body = await request.json() if request.can_read_body else None
        key = request_key(request.path, body) | {"role": self.role}
        repeat = self.repeats[text := json.dumps(key)]
        lines = self.vllm.answer(request.path, body, key, repeat)
        is_pull = body and body.get("kv_transfer_params", {}).get("do_remote_prefill")
        if is_pull and (self.folder / "hold-pull").exists() and not (self.folder / "held").exists():
            lines = as_stream(await asyncio.shield(self.delayed(lines)))
        try:
            response = web.StreamResponse(status=await anext(lines))
        except aiohttp.ClientError:
            return web.Response(status=503)
        self.repeats[text] += 1
        try:
            await response.prepare(request)
            await self.relay(lines, response, self.take_limit() if body else None)
        finally:
            await lines.aclose()
        return response

    async def relay(self, lines, response, limit):
        async for line in lines:
            await response.write(f"{line}\n\n".encode())
            if limit and (limit := limit - len(tokens_in(line))) <= 0:
                async for _ in lines:  # The recording gets the whole reply.
                    pass
                (self.folder / "held").touch()
                await asyncio.Future()

    def take_limit(self):
        if (file := self.folder / "hold-tokens").exists():
            limit = int(file.read_text())
            file.unlink()
            return limit
        return None

    async def delayed(self, lines):
        (self.folder / "held").touch()
        while (self.folder / "hold-pull").exists():
            await asyncio.sleep(0.02)
        status, *events = [line async for line in lines]
        tokens = [token for event in events for token in tokens_in(event)]
        (self.folder / "late-reply.new").write_text(json.dumps(tokens))
        (self.folder / "late-reply.new").rename(self.folder / "late-reply.json")
        return [status, *events]


async def as_stream(items):
    for item in items:
        yield item


def flag(arguments, name):
    return arguments[arguments.index(name) + 1]


async def serve(folder, setup, arguments):
    stand_in = StandIn(folder, setup, arguments)
    await stand_in.vllm.start()
    runner = web.ServerRunner(web.Server(stand_in.handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, flag(arguments, "--host"), int(flag(arguments, "--port"))).start()
    await asyncio.Future()


if __name__ == "__main__":
    folder, arguments = Path(sys.argv[1]), sys.argv[2:]
    setup = json.loads((folder / "setup.json").read_text())
    if "serve" in arguments:
        asyncio.run(serve(folder, setup, arguments))
    else:
        print(setup["version"], True)  # The adapter has asked which vLLM is installed.
