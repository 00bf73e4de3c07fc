"""Who may call: bearer keys, `Host` and `Origin` on loopback, and nobody through a proxy while there is no key."""

import hashlib
import hmac
import ipaddress
import os
import secrets
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import ForbiddenError, UnauthorizedError
from dppserve_service.base.settings import Settings
from dppserve_service.web.exchange import Exchange

_PROBES = ("/healthz", "/readyz")
# These hold no data. Every other path needs a key, if there is one.
_PUBLIC = frozenset({*_PROBES, "/v1/info", "/", "/docs", "/openapi.json"})
_PUBLIC_FOLDERS = ("/playground/", "/static-offline-docs/")
_PROXY_HEADERS = (b"forwarded", b"via", b"x-real-ip")


class Access:
    def __init__(self, settings: Settings) -> None:
        self._digests = [(_digest(key.encode()), writes) for key, writes in keys_in_force(settings).items()]
        self._checks_hosts = _is_loopback(settings.host)
        self._allowed = frozenset(map(_host_name, settings.allowed_hosts)) - {""}

    def check(self, exchange: Exchange, writes: bool) -> None:
        """Raise unless this request may go on."""
        headers, path, version = exchange.headers, exchange.scope["path"], exchange.scope["http_version"]
        if not self._digests and (sign := _sign_of_proxy(version, *headers)) and path not in _PROBES:
            raise ForbiddenError(
                f"This request seems to come through a proxy ({sign}), but the server has no key, so whoever reaches "
                "the proxy could read and delete its data. Set api_keys (DPPSERVE_API_KEYS) and send one of them."
            )
        # Any web page can make a browser call loopback, directly or by pointing its own name there.
        for header in (b"host", b"origin") if self._checks_hosts else ():
            if header in headers and not _is_welcome(headers[header], self._allowed):
                raise ForbiddenError(
                    f"The {header.decode().title()} header is {headers[header].decode('latin-1')!r}, which is not "
                    "this machine. To admit a proxy's name, add it to allowed_hosts."
                )
        if self._digests and path not in _PUBLIC and not path.startswith(_PUBLIC_FOLDERS):
            self._check_key(headers.get(b"authorization", b""), writes)

    def _check_key(self, authorization: bytes, writes: bool) -> None:
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthorizedError("This call needs a key. Send the header `Authorization: Bearer <key>`.")
        sent = _digest(key.strip())
        rights = [may_write for digest, may_write in self._digests if hmac.compare_digest(digest, sent)]
        if not rights:
            raise UnauthorizedError("The bearer key is not one of this server's.")
        if writes and not rights[0]:
            raise ForbiddenError("This key is read-only, and the call changes what is stored. Use a read-write key.")


@lru_cache(maxsize=16)
def _sign_of_proxy(http_version: str, *header_names: bytes) -> str | None:
    for name in header_names:
        if name in _PROXY_HEADERS or name.startswith(b"x-forwarded"):
            return f"it has the header {name.decode('latin-1').title()}"
    # A bare `proxy_pass` of nginx adds no header, and shows only in this.
    return "it speaks HTTP/1.0" if http_version == "1.0" else None


def _digest(key: bytes) -> bytes:
    """Keys are compared by their hashes, so that not even their length shows in the time taken."""
    return hashlib.sha256(key).digest()


@lru_cache(maxsize=64)
def _is_welcome(address: bytes, allowed: frozenset[str]) -> bool:
    name = _host_name(address.decode("latin-1"))
    return _is_loopback(name) or name in allowed


def _host_name(address: str) -> str:
    """The name in `name:port` or `scheme://name:port`; empty if there is none."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
    except ValueError:
        return ""
    return "" if parts.username is not None else parts.hostname or ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def needs_key(settings: Settings) -> bool:
    return bool(settings.api_keys or settings.read_only_keys) or not _is_loopback(settings.host)


def keys_in_force(settings: Settings) -> dict[str, bool]:
    """Each key, and whether it may write. A service that listens beyond loopback always has one."""
    keys = {key.get_secret_value(): False for key in settings.read_only_keys}
    keys |= {key.get_secret_value(): True for key in settings.api_keys}
    if not keys and needs_key(settings):
        keys[_own_key(settings.data_dir / "api-key")] = True
    return keys


def _own_key(path: Path) -> str:
    """The key in `path`. Of several processes that find none, one makes it, and only that one shows it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        key = secrets.token_urlsafe(32)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".api-key-") as draft:
            print(key, file=draft, flush=True)
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)
                print(f"No key is configured, so one was made. It is kept in {path} and shown only now:")
                print(f"  Authorization: Bearer {key}", flush=True)
    if not (key := path.read_text().strip()):
        raise InvalidInputError(f"{path} is empty. Put a key in it, or delete it to have a new one made.")
    return key
