"""Who may reach the built-in server, and the command lines that it refuses."""

import socket
import ssl
import subprocess
import urllib.request

import pytest

import builtin
import harness
import hosts
from builtin import call

ASK = {"inputs": "where is my card"}


def test_without_a_key_a_loopback_server_answers_no_foreign_host_or_page(archive, tmp_path):
    flags = ("--allowed-host=*.example.com", "--cors-origin=http://localhost:3000", "--access-log")
    with builtin.serve(tmp_path, archive, *flags) as server:
        for headers, status in (
            ({"Host": "rebound.example.org"}, 403),
            ({"Host": "127.0.0.1.example.org"}, 403),
            ({"Origin": "https://example.org", "Content-Type": "text/plain"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Mode": "no-cors", "Sec-Fetch-Site": "cross-site"}, 403),
            ({"Origin": "http://localhost:3000"}, 200),
            ({"Origin": f"http://127.0.0.1:{server.port}"}, 200),
            *[({"Host": host}, 200) for host in ("LOCALHOST:1", "[::1]:8080", "models.example.com")],
        ):
            assert call(server, "/invocations", ASK, headers=headers).status == status, headers
        assert "--allowed-host" in call(server, "/v1/models", headers={"Host": "example.org"}).message
        assert call(server, "/ping", headers={"Host": "10.0.0.7"}).status == 200
    assert "route=/invocations model=tiny model_version=0 status=200" in server.log


def test_tls(archive, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-out",
        certificate,
        "-keyout",
        key,
        *subject,
    ]
    subprocess.run(command, check=True, capture_output=True)
    with builtin.serve(tmp_path, archive, "--ssl-certfile", certificate, "--ssl-keyfile", key) as server:
        url, trusting = f"https://127.0.0.1:{server.port}", ssl.create_default_context(cafile=certificate)
        assert urllib.request.urlopen(f"{url}/predict", b'{"inputs": "a"}', context=trusting).status == 200
        assert (url in server.log, server.get("/ping").status) == (True, 0)


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["a", "b", "--server=torchserve"], {}, "More than one model needs the built-in server"),
        (["a", "--server=mms"], {"SAFESERVE_API_KEY": "k"}, "SAFESERVE_API_KEY needs the built-in server"),
        (["a", "--api-key="], {}, "must not be empty"),
        (["a"], {"SAFESERVE_API_KEY": ""}, "must not be empty"),
        (["x/a", "y/a"], {}, "would both be called a"),
        (["a", "b", "--name=c"], {}, "Write NAME=MODEL"),
        (["--model-store=missing"], {}, "is not a folder"),
        (["a", "--ssl-certfile=missing"], {}, "must be a certificate"),
        (["a", "--server=mms", "--metrics-port=9"], {}, "MMS has no Prometheus endpoint"),
        (["a"], {"SAFESERVE_SERVER": "triton"}, "SAFESERVE_SERVER must be"),
        (["./a", "./b"], {}, "None of the models can serve"),
        (["TINY", "--memory-limit=1MB"], {}, "Raise --memory-limit"),
        (["TINY", "--server=torchserve"], {"PATH": "", "JAVA_HOME": ""}, "needs Java 17"),
    ],
)
def test_a_command_that_cannot_work_says_why(tiny, tmp_path, arguments, variables, cause):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [harness.BIN / "safeserve", "serve", *(tiny if each == "TINY" else each for each in arguments)]
    with harness.Server([*command, "--port", port], port, tmp_path, variables) as server:
        assert server.process.wait(60) == 1
    assert cause in server.log.splitlines()[-1]


def test_the_key_is_not_packaged_and_a_host_that_cannot_check_it_refuses(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFESERVE_API_KEY", builtin.KEY)
    folder = hosts.unpacked(tiny, tmp_path, "--compile=off")
    assert not any(builtin.KEY.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    with hosts.toolkit("safeserve.handler:handle", tmp_path) as server:
        harness.wait_for(lambda: "this host cannot check it" in server.log, 120, "the refusal")
