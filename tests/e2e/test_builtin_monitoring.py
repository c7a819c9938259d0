"""The built-in server's logs and traces, and its alert rules and dashboard on a real Prometheus."""

import http.server
import json
import re
import shutil
import subprocess
import threading
from urllib.parse import urlencode

import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import builtin
import harness
from builtin import AUTHORIZED, KEY, call
from harness import free_port
from paths import ROOT

pytestmark = pytest.mark.clients

ALERTS, DASHBOARD = ROOT / "docs/alerts.yaml", ROOT / "docs/dashboard.json"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
PRIVATE, TRACE = "zebra", "0af7651916cd43dd8448eb211c80319c"
FILES = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
HOOKS = (
    "import sys\nprint('a stray line', file=sys.stderr)\ndef output_fn(prediction, accept):\n    return prediction\n"
)


@pytest.fixture(scope="module")
def collector():
    """Its port, and the spans that it has been sent."""
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening.server_port, spans
        listening.shutdown()


@pytest.fixture(scope="module")
def server(tiny, collector, tmp_path_factory):
    """With the config of the Kubernetes manifest."""
    home = tmp_path_factory.mktemp("monitored")
    (shutil.copytree(tiny, home / "models/tiny") / "code").mkdir()
    (home / "models/tiny/code/hooks.py").write_text(HOOKS)
    (home / "models/cut.mar").write_text("no archive")
    config = next(yaml.safe_load_all((ROOT / "docs/kubernetes-builtin.yaml").read_text()))["data"]["serve.yaml"]
    own = "models:\n  tiny: {threshold: 1, compile: off, precision: float32}\n"
    (home / "serve.yaml").write_text(config.replace("/models", "models") + own)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector[0]}", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with builtin.serve(home, "--config=serve.yaml", env=env | {"SAFESERVE_API_KEY": KEY}) as server:
        yield server


def test_the_log_and_the_traces_tell_of_each_request_and_hold_nothing_that_a_caller_wrote(server, collector):
    headers = AUTHORIZED | {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01", "User-Agent": PRIVATE}
    reply = call(server, "/predictions/tiny", {"inputs": PRIVATE}, headers=headers | {"X-Request-Id": "first"})
    assert reply.json()[0]["unsure"]
    for path in (f"/predictions/tiny?{PRIVATE}=1", f"/predictions/{PRIVATE}", f"/{PRIVATE}"):
        assert call(server, path, {"inputs": PRIVATE}, headers=headers).status in (400, 404)

    def own_spans():
        return [span for span in collector[1] if span.trace_id.hex() == TRACE]

    harness.wait_for(lambda: len(own_spans()) == 4, 30, "the spans")
    attributes = {each.key: each.value.string_value for each in own_spans()[0].attributes}
    assert (own_spans()[0].name, attributes["safeserve.model"]) == ("POST /predictions/{name}", "tiny")
    lines = list(map(json.loads, server.log.splitlines()))
    access = [line for line in lines if line.get("trace_id") == TRACE]
    assert [line["status"] for line in access] == [200, 400, 404, 404]
    expected = {"request_id": "first", "model": "tiny", "route": "/predictions/{name}", "reply_bytes": len(reply.body)}
    assert access[0].items() >= (expected | {"model_version": reply.headers["X-Safeserve-Model"]}).items()
    assert {"a stray line"} == {line["message"] for line in lines if "stray" in line["message"]}
    assert [word for word in (PRIVATE, KEY) if word in server.log + str(collector[1])] == []


def test_the_dashboards_queries_and_the_rules_work_on_what_the_server_exports(server, tmp_path):
    job = {"job_name": "safeserve", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": [str(ALERTS)]}
    config["scrape_configs"] = [job | {"authorization": {"credentials": KEY}}]
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with harness.Server(
        ["prometheus", f"--web.listen-address=127.0.0.1:{(port := free_port())}", *FILES], port, tmp_path
    ) as prometheus:

        def finds(expression):
            call(server, "/predictions/tiny", {"inputs": "my card"})
            query = expression.replace("$model", ".*").replace("$__rate_interval", "1m")
            reply = prometheus.get(f"/api/v1/query?{urlencode({'query': query})}")
            assert reply.status in (0, 200, 503), reply
            return reply.status == 200 and [
                each for each in reply.json()["data"]["result"] if each["value"][1] != "NaN"
            ]

        queries = [
            target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]
        ]
        # Without its thresholds, a rule has to match series.
        unbounded = [
            re.sub(r"(>|==) [\d.]+|> (?=safeserve)", lambda m: ">= 0" if m[1] else "< ", rule["expr"])
            for rule in RULES.values()
        ]
        for expression in queries + unbounded:
            harness.wait_for(lambda: finds(expression), 60, expression)  # noqa: B023
        [alert] = harness.wait_for(lambda: finds("ALERTS"), 30, "an alert")
    assert (alert["metric"]["alertname"], alert["metric"]["ModelName"]) == ("SafeserveModelFailed", "cut")


OK = {'safeserve_requests_total{outcome="ok"}': "0+600x60"}
TROUBLES = {
    "SafeserveDown": {'up{job="safeserve"}': ("1x60", "0x60")},
    "SafeserveModelFailed": {"safeserve_model_failed": ("0x60", "1x60")},
    "SafeserveErrors": OK | {'safeserve_requests_total{outcome="internal"}': ("0+1x60", "0+20x60")},
    "SafeserveOverloaded": OK | {'safeserve_requests_total{outcome="overloaded"}': ("0+10x60", "0+100x60")},
    "SafeserveEnginesLost": {"safeserve_restarts_total": ("0x40 1x20", "0+1x60")},
    "SafeserveWorkerFailed": {"safeserve_workers_failed": ("0x60", "1x60")},
    "SafeserveStoreWarning": {"safeserve_store_warnings": ("0x60", "1x60")},
    "SafeserveOverMemoryLimit": {"safeserve_memory_limit_bytes": "5x60", "safeserve_memory_bytes": ("4x60", "6x60")},
    "SafeserveServesEagerly": {'safeserve_mode{mode="eager"}': "1x60", "safeserve_fallbacks_total": ("0x60", "3x60")},
}


def test_each_alert_is_quiet_while_all_is_well_and_alone_fires_for_its_trouble(tmp_path):
    tests = []
    for name in RULES:
        for troubled in (False, True):
            series = [
                {"series": each, "values": values if isinstance(values, str) else values[troubled]}
                for each, values in TROUBLES[name].items()
            ]
            firing = [{"labels": f'{{alertname="{name}"}}', "value": 1}] * troubled
            query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "45m"}
            tests.append(
                {"interval": "1m", "input_series": series, "promql_expr_test": [query | {"exp_samples": firing}]}
            )
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
