"""TEMPORAL_* settings select a real cluster. Here it is the dev server behind a TLS proxy."""

import asyncio
import shutil
import ssl
from contextlib import asynccontextmanager, suppress

import hpack
import pytest
import trustme

import perdure
from tests.graphs import reference


@asynccontextmanager
async def tls_proxy(address, authority, *, mutual):
    """Yields its port, and the bytes that each client sent."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["h2"])
    authority.issue_cert("temporal.test").configure_cert(context)
    if mutual:
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    sent, pipes = [], []

    async def pipe(reader, writer, copy):
        try:
            with suppress(OSError):
                while data := await reader.read(65536):
                    copy += data
                    writer.write(data)
        finally:
            writer.transport.abort()

    async def relay(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(*address.split(":"))
        sent.append(bytearray())
        pipes.append(
            asyncio.gather(
                pipe(reader, upstream_writer, sent[-1]), pipe(upstream_reader, writer, bytearray())
            )
        )

    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    yield server.sockets[0].getsockname()[1], sent
    server.close()
    for each in pipes:
        each.cancel()
    await asyncio.gather(*pipes, return_exceptions=True)


def first_headers(stream):
    frames = stream[len(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n") :]
    while frames[3] != 1:
        frames = frames[9 + int.from_bytes(frames[:3]) :]
    return dict(hpack.Decoder().decode(bytes(frames[9 : 9 + int.from_bytes(frames[:3])])))


@pytest.mark.parametrize("proof", ["api key", "client certificate"])
async def test_a_thread_runs_over_tls(perdure_temporal, tmp_path, monkeypatch, proof):
    authority = trustme.CA()
    async with tls_proxy(perdure_temporal, authority, mutual=proof != "api key") as (port, sent):
        monkeypatch.setenv("PERDURE_HOME", str(tmp_path))
        monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{port}")
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "temporal.test")
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_DATA", authority.cert_pem.bytes().decode())
        if proof == "api key":
            monkeypatch.setenv("TEMPORAL_API_KEY", "sesame")
        else:
            mine = authority.issue_cert("worker.test")
            monkeypatch.setenv("TEMPORAL_TLS_CLIENT_CERT_DATA", mine.cert_chain_pems[0].bytes().decode())
            monkeypatch.setenv("TEMPORAL_TLS_CLIENT_KEY_DATA", mine.private_key_pem.bytes().decode())
        async with perdure.embedded({"g": reference.linear}) as client:
            assert (await (await client.start("g", {"n": 1})).result())["n"] == 4
        keys = {first_headers(stream).get("authorization") for stream in sent}
        assert keys == {"Bearer sesame" if proof == "api key" else None}

        monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_DATA", trustme.CA().cert_pem.bytes().decode())
        with pytest.raises(perdure.Unavailable, match="Cannot reach Temporal"):
            await perdure.Client.connect()


async def test_a_server_that_dies_at_start_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_TEMPORAL_CLI", shutil.which("false"))
    with pytest.raises(perdure.Unavailable, match="did not start"):
        async with perdure.embedded({}, home=tmp_path):
            pass
