"""The built-in server's reading of forms and URLs, and its sizes."""

import argparse
import contextlib
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from urllib3 import encode_multipart_formdata

from safeserve.cli import flags
from safeserve.core.errors import RequestError
from safeserve.hosts.builtin import parts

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
