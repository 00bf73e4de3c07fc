"""The bearer keys in force. A service that listens beyond loopback always has one."""

import ipaddress
import os
import secrets
import tempfile
from pathlib import Path

from dppserve.errors import InvalidInputError
from dppserve_service.base.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def needs_key(settings: Settings) -> bool:
    return bool(settings.api_keys or settings.read_only_keys) or not is_loopback(settings.host)


def keys_in_force(settings: Settings) -> dict[str, bool]:
    """Each key, and whether it may write."""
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
            try:
                os.link(draft.name, path)
            except FileExistsError:
                pass
            else:
                print(f"No key is configured, so one was made. It is kept in {path} and shown only now:")
                print(f"  Authorization: Bearer {key}", flush=True)
    if not (key := path.read_text().strip()):
        raise InvalidInputError(f"{path} is empty. Put a key in it, or delete it to have a new one made.")
    return key
