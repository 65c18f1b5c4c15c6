"""The address of an endpoint, and where its key is."""

from urllib.parse import urlsplit

from seatrial.core.errors import InputError

DEFAULT_KEY = "OPENAI_API_KEY"


def require_plain_url(base_url: str) -> str:
    """The address is stored with results, so it may hold no secret."""
    parts = urlsplit(base_url)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(f"the address holds a password or a query.\nRemove it, and put the key in {DEFAULT_KEY}.")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError("the address must start with http:// or https://, as in http://127.0.0.1:8000/v1.")
    return base_url
