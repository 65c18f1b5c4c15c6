"""The address of an endpoint, and where its key is."""

import os
import re
from contextlib import suppress
from urllib.parse import urlsplit

from seatrial.core.errors import InputError

DEFAULT_KEY = "OPENAI_API_KEY"


def require_plain_url(base_url: str) -> str:
    """The address is stored with results, so it may hold no secret."""
    if len(base_url) > 2_000:
        raise InputError("the address is over 2,000 characters long.\nWrite it as in http://127.0.0.1:8000/v1.")
    # Before it is parsed: a slash in a password would end the host, and the parser's errors quote what they met.
    if re.search(r"[?#]|//(?:[^/]*|[^/]*:(?!\d+/).*)@", base_url):
        raise InputError(f"the address holds a password or a query.\nRemove it, and put the key in {DEFAULT_KEY}.")
    with suppress(ValueError):
        parts = urlsplit(base_url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", base_url):
            return base_url
    raise InputError("the address is not valid.\nWrite it as in http://127.0.0.1:8000/v1, with http:// or https://.")


def origin_of(base_url: str) -> tuple[str, str | None, int]:
    """What two addresses must share for one's key to go to the other.

    >>> origin_of("https://Models.test/v1") == origin_of("https://models.test:443/judge/v1")
    True
    """
    parts = urlsplit(base_url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def require_variable_name(name: str) -> str:
    """The name is stored with results, and many keys, such as the hub's, would pass for one."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name) or (re.search(r"[^\W_]{20}", name) and name not in os.environ):
        raise InputError("give the name of the variable, not the key.")
    return name
