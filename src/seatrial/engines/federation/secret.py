"""The secret of a federation on one machine, which its user need not choose."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from seatrial.engines.federation.transport import FederationError

SECRET_VARIABLE = "SEATRIAL_FEDERATION_SECRET"


def own_secret() -> str:
    """The same in all of one user's processes, from a file that nobody else can read."""
    file = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial" / "federation-secret"
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
                draft.write(secrets.token_hex())
                draft.flush()
                with suppress(FileExistsError):  # The ends start together, and the first one's must stand.
                    os.link(draft.name, file)
        secret = file.read_text(encoding="utf-8")
    except OSError as error:
        raise FederationError(
            f"Cannot keep a secret in {file}: {error.strerror}.\nSet {SECRET_VARIABLE} at every end."
        ) from error
    if not secret:
        raise FederationError(f"{file} is empty.\nDelete it, and run again.")
    return secret
