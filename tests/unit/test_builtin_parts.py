"""The built-in server's reading of forms and URLs, and its sizes."""

import argparse
import asyncio
import contextlib
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from urllib3 import encode_multipart_formdata

from safeserve.cli import flags
from safeserve.core.errors import RequestError
from safeserve.core.settings import Settings
from safeserve.diagnostics import driver
from safeserve.hosts.builtin import parts
from safeserve.hosts.builtin.memory import Memory

FORM = "application/x-www-form-urlencoded"
FIELDS = st.dictionaries(st.text("abcé_", min_size=1), st.binary(), min_size=1, max_size=5)


def contents(*arguments):
    return {name: bytes(part.content) for name, part in parts.split(*arguments).items()}


@given(FIELDS, st.booleans())
def test_every_byte_of_a_field_is_kept(fields, as_files):
    body, content_type = encode_multipart_formdata({k: ("a.txt", v) if as_files else v for k, v in fields.items()})
    assert contents(bytearray(body), content_type, b"") == fields
    assert contents(bytearray(urlencode(fields).encode()), FORM, b"") == fields
    assert contents(bytearray(b"a"), "text/plain", urlencode(fields).encode()) == fields | {"body": b"a"}


@given(FIELDS, st.integers(5, 40))
def test_a_form_that_is_cut_short_is_refused(fields, missing):
    body, content_type = encode_multipart_formdata(fields)
    with pytest.raises(RequestError, match="cut short"):
        parts.split(bytearray(body[:-missing]), content_type, b"")


@given(st.binary(), st.sampled_from([FORM, "multipart/form-data", "multipart/form-data; boundary=b"]), st.binary())
def test_any_bytes_are_read_or_refused_as_the_callers_fault(junk, content_type, query):
    for body in (junk, b"--b\r\nContent-Disposition: " + junk + b"\r\n\r\na\r\n--b--\r\n"):
        with contextlib.suppress(RequestError):
            assert all(isinstance(name, str) for name in parts.split(bytearray(body), content_type, query))


def test_sizes():
    assert list(map(flags.size, ["4GiB", "4Gi", "4 gb", "1.5G", "500MB"])) == [2**32, 2**32, 4e9, 1.5e9, 5e8]
    for unclear in ("4", "0GB", "GiB", "-1GB"):
        with pytest.raises(argparse.ArgumentTypeError):
            flags.size(unclear)


@pytest.mark.parametrize(
    ("chosen", "groups"),
    [({"workers": 2}, [[1], [2]]), ({"num_shard": 2}, [[2, 3]]), ({"model_parallel": True}, [[0, 1, 2, 3]])],
)
def test_a_model_is_placed_on_the_emptiest_gpus_that_it_will_use(chosen, groups, monkeypatch):
    monkeypatch.setattr(driver, "gpus", lambda: [SimpleNamespace(free=each * 1e9) for each in (2, 9, 5, 5)])
    version = SimpleNamespace(settings=Settings(**{"workers": 1} | chosen), weight_bytes=10**6, gpu_memory=0)
    assert asyncio.run(Memory(10**9, evicts=True)._choose_gpus("m", version)) == groups
