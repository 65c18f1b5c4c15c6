"""The SuperLink's process: Flower's ASGI application behind our guard. Its settings come on standard input."""

import json
import os
import sys
import threading

import uvicorn
from uvicorn.importer import import_from_string

from seatrial.engines.federation.flower.access import Guard


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    # Standard input closes when the server ends, however it ends, so this cannot outlive it.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    # Unlike the `flower-superlink` command, the bare application starts no runner of apps.
    guarded = Guard(import_from_string("flwr.superlink.main:app"), settings.pop("secret"), settings.pop("owner_key"))
    uvicorn.run(guarded, ws="none", log_level="error", access_log=False, **settings)


if __name__ == "__main__":
    main()
