"""Posting a notice, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac
import time

from perdure.core.text import to_json
from perdure.core.types.status import Notice

SECONDS = 15


async def post(url: str, secret: str, notice: Notice) -> str | None:
    """Post the notice, and return what went wrong, if anything. That omits the URL: many hold a token."""
    import httpx

    body, now = to_json(notice).encode(), str(int(time.time()))
    key = base64.b64decode(secret.removeprefix("whsec_")) if secret.startswith("whsec_") else secret.encode()
    signature = base64.b64encode(hmac.digest(key, f"{notice.id}.{now}.".encode() + body, "sha256")).decode()
    headers = {
        "content-type": "application/json",
        "webhook-id": notice.id,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{signature}",
    }
    try:
        async with (
            asyncio.timeout(SECONDS),
            httpx.AsyncClient(timeout=None) as client,
            client.stream("POST", url, content=body, headers=headers) as reply,
        ):
            return None if reply.is_success else f"the webhook replied {reply.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        return f"the webhook could not be reached ({type(error).__name__})"
