"""Checking an identity provider's JWTs against the keys that it publishes."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

import httpx
import jwt

from perdure.core.errors import Refused, Unavailable
from perdure.core.text import brief
from perdure.gateway.auth.callers import Caller
from perdure.gateway.options import Oidc, checked_url

logger = logging.getLogger("perdure")

ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA"]
"""None that is symmetric: a published key would then let anyone sign."""
KEEP_SECONDS = 300
COOL_DOWN_SECONDS = 5
"""Between two fetches, so that made-up key ids cannot have the gateway flood the provider."""
LEEWAY_SECONDS = 30


class Verifier:
    """Verifies one provider's JWTs, and keeps its keys fresh."""

    def __init__(self, settings: Oidc) -> None:
        self._settings = settings
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at, self._fetching = float("-inf"), asyncio.Lock()

    async def caller(self, token: str) -> Caller | None:
        """Return whom a valid token names. Raises `Unavailable` if the keys have never been fetched."""
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
        except jwt.PyJWTError:
            return None
        for key in await self._keys_for(key_id):
            with suppress(jwt.PyJWTError, Refused, TypeError):
                return self._verified(token, key)
        return None

    def _verified(self, token: str, key: jwt.PyJWK) -> Caller | None:
        settings = self._settings
        claims = jwt.decode(
            token,
            key.key,
            ALGORITHMS,
            audience=settings.audience,
            issuer=settings.issuer,
            leeway=LEEWAY_SECONDS,
            options={"require": ["exp", "iss", "aud"]},
        )
        name, roles = _claim(claims, settings.name_claim), _claim(claims, settings.roles_claim)
        if settings.name_claim == "email" and claims.get("email_verified") in (False, "false"):
            return None
        roles = roles.split() if isinstance(roles, str) else roles
        return Caller(name, roles if isinstance(roles, list) else ())

    async def _keys_for(self, key_id: str | None) -> list[jwt.PyJWK]:
        def fitting() -> list[jwt.PyJWK]:
            return [key for key in self._keys if key_id in (None, key.key_id)]

        if not fitting() or time.monotonic() > self._fetched_at + KEEP_SECONDS:
            async with self._fetching:
                if time.monotonic() > self._fetched_at + COOL_DOWN_SECONDS:
                    await self._fetch()
        if not self._keys:
            raise Unavailable("The identity provider's keys cannot be fetched. The gateway's log says why.")
        return fitting()

    async def _fetch(self) -> None:
        """Fetch the keys. On failure the old ones stay, so that the provider's outage signs nobody out."""
        try:
            async with httpx.AsyncClient(timeout=5) as http:
                if (url := self._settings.jwks_url) is None:
                    issuer = self._settings.issuer.rstrip("/")
                    about = await http.get(f"{issuer}/.well-known/openid-configuration")
                    url = checked_url(about.raise_for_status().json()["jwks_uri"])
                found = jwt.PyJWKSet.from_dict((await http.get(url)).raise_for_status().json())
            self._keys = [key for key in found.keys if key.key_type != "oct" and key.public_key_use != "enc"]
        except (httpx.HTTPError, jwt.PyJWTError, AttributeError, KeyError, TypeError, ValueError) as error:
            logger.warning("Cannot fetch the keys of %s: %s", self._settings.issuer, brief(repr(error)))
        self._fetched_at = time.monotonic()


def _claim(claims: Any, path: str) -> Any:
    """Return a claim by its name, or by a path such as realm_access.roles."""
    if path in claims:
        return claims[path]
    for name in path.split("."):
        claims = claims.get(name) if isinstance(claims, dict) else None
    return claims
