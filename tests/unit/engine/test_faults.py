"""Which errors pass, and how long to wait before the next attempt."""

import socket
import time
import urllib.error
from email.utils import formatdate

import httpx
import pytest
import requests

from perdure.engine.failures import passing_fault


def httpx_status(status, **headers):
    response = httpx.Response(status, headers=headers)
    return httpx.HTTPStatusError("bad", request=httpx.Request("GET", "http://127.0.0.1"), response=response)


def requests_status(status):
    response = requests.Response()
    response.status_code, response.headers["Retry-After"] = status, "7"
    return requests.HTTPError(response=response)


def raised_from(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "delay"),
    [
        (ConnectionResetError(), 1),
        (TimeoutError(), 1),
        (socket.gaierror(), 1),
        (httpx.ReadTimeout("slow"), 1),
        (requests.ConnectionError(), 1),
        (urllib.error.URLError(ConnectionRefusedError()), 1),
        (httpx_status(529), 1),
        (httpx_status(429, **{"retry-after": "nonsense"}), 1),
        (httpx_status(429, **{"retry-after": "999999"}), 3600),
        (httpx_status(429, **{"retry-after": formatdate(time.time() + 86400, usegmt=True)}), 3600),
        (requests_status(429), 7),
        (raised_from(RuntimeError("wrapped"), ConnectionError()), 1),
        (ExceptionGroup("both", [TimeoutError(), requests_status(503)]), 7),
        (ExceptionGroup("mixed", [TimeoutError(), KeyError()]), None),
        (raised_from(ValueError("the user's verdict"), ConnectionError()), None),
        (httpx_status(401), None),
        (httpx.UnsupportedProtocol("no scheme"), None),
        (FileNotFoundError(), None),
        (RuntimeError(), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_errors_are_told_apart_by_cause(error, delay):
    fault = passing_fault(error)
    assert (fault and fault.delay(0)) == delay
