"""Spans, as a collector gets them."""

import contextlib
import http.server
import threading

import grpc
import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from relay_protocol.v1 import router_pb2 as pb
from relay_protocol.v1.router_pb2_grpc import RouterStub
from tests.support.models import MODEL
from tests.support.threaded import ThreadedCluster

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PARENT = f"00-{TRACE}-{CALLER}-01"


@contextlib.contextmanager
def traced(spans):
    """Leaving stops the cluster, which sends the spans that it still holds."""

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            assert b"secret" not in body
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        with ThreadedCluster(otlp_endpoint=endpoint, bypass_ratio=2) as cluster:
            yield cluster
        server.shutdown()


def attribute(span, key):
    return next(pair.value.string_value for pair in span.attributes if pair.key == key)


def over_http(cluster, pins, parent=PARENT):
    with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="-") as client:
        client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "a secret"}],
            max_tokens=4,
            extra_body={"kvrelay": pins},
            extra_headers={"traceparent": parent},
        )


def over_grpc(cluster, pins):
    request = pb.GenerateRequest(
        prompt={"text": "a secret"}, options={"max_tokens": 4}, placement=pins
    )
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        list(RouterStub(channel).Generate(request, metadata=[("traceparent", PARENT)]))


@pytest.mark.parametrize(
    ("ask", "pins", "stages"),
    [
        (over_grpc, {}, "route@router prefill@decode-0 decode@decode-0"),
        (
            over_http,
            {"prefill_worker": "prefill-0"},
            "route@router reserve@decode-0 prefill@prefill-0 transfer@prefill-0 decode@decode-0",
        ),
    ],
)
def test_the_stages_tile_the_request_within_the_callers_trace(ask, pins, stages):
    with traced(spans := []) as cluster:
        ask(cluster, pins)
    *children, root = spans
    assert " ".join(f"{s.name}@{attribute(s, 'kvrelay.worker')}" for s in children) == stages
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert root.parent_span_id.hex() == CALLER
    assert {span.parent_span_id for span in children} == {root.span_id}
    starts = [span.start_time_unix_nano for span in children] + [root.end_time_unix_nano]
    ends = [root.start_time_unix_nano] + [span.end_time_unix_nano for span in children]
    assert starts == ends == sorted(ends)


def test_a_malformed_context_starts_a_new_trace():
    with traced(spans := []) as cluster:
        over_http(cluster, {}, parent="nonsense")
    assert (spans[-1].name, spans[-1].parent_span_id) == ("request", b"")
