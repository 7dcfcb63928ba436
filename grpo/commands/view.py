"""`grpo view`: serve the pages of one or more runs on this machine."""

import errno
import secrets
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo.errors import InputError

HOST = "127.0.0.1"
USUAL_PORT = 8400


def view_command(runs: list[Path], port: int | None) -> None:
    try:
        import uvicorn

        from grpo.view.server import make_app
    except ModuleNotFoundError as error:
        raise InputError(f'grpo view needs {error.name}. Install the `view` extra: pip install -e ".[view]"') from None
    with TemporaryDirectory() as scratch:
        token = secrets.token_hex(24)
        app = make_app(runs, Path(scratch), token)
        with _listen(port) as listener:
            address = f"http://{HOST}:{listener.getsockname()[1]}/?token={token}"
            print(f"Open {address} in a browser. Ctrl-C stops the server.", flush=True)
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
            server.run([listener])


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return socket.create_server((HOST, 0))
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
