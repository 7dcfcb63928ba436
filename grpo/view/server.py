"""The web application. It serves no file, and answers only requests that have its token and a loopback host name."""

import hmac
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import urlencode

import duckdb
from pyarrow import ArrowException
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from grpo.checkpoint.rollout_files import HELD_OUT, TRAINING
from grpo.errors import InputError, first_line
from grpo.reporting.logs import run_names
from grpo.reporting.templates import render
from grpo.view import queries
from grpo.view.pages import PAGES
from grpo.view.store import connect
from grpo.view.visit import Address, Run, Visit

# A page on the web can point its own name at 127.0.0.1, and would then be allowed to read the answers.
HOSTS = ["127.0.0.1", "localhost"]
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}
NO_TOKEN = "Open the whole address that `grpo view` has printed, with its token."


def make_app(folders: list[Path], scratch: Path, token: str) -> Starlette:
    paths = [folder.resolve() for folder in folders]
    database = connect([path / kind for path in paths for kind in (TRAINING, HELD_OUT)], scratch)
    runs = [Run(name, path, database, scratch) for name, path in zip(run_names(folders), paths, strict=True)]
    one_at_a_time = Lock()  # this lock bounds the memory; each query uses several cores

    def respond(page: str, request: Request) -> Response:
        query = {key: value for key, value in request.query_params.items() if value}
        cookie = f"grpo-view-{request.url.port}"  # a browser shares its cookies among all ports of a host
        sent = query.pop("token", None) or request.cookies.get(cookie, "")
        if not hmac.compare_digest(sent.encode(), token.encode()):
            return PlainTextResponse(NO_TOKEN, 403, HEADERS)
        with one_at_a_time:
            text, status = _render(page, query, runs)
        response = HTMLResponse(text.encode(errors="replace"), status, HEADERS)
        response.set_cookie(cookie, token, httponly=True, samesite="strict")
        return response

    routes = [Route("/" + page.removeprefix("curves"), partial(respond, page)) for page in PAGES]
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=HOSTS)])


def _render(page: str, query: dict[str, Any], runs: list[Run]) -> tuple[str, int]:
    def link(to: str, *, keeps: bool = False, **changes: Any) -> str:
        """Return a page's address, for the same run. With `keeps`, it also keeps the rest of this page's query."""
        values = {key: query[key] for key in query if keeps or key == "run"} | changes
        given = {key: value for key, value in values.items() if value is not None}
        return f"/{to.removeprefix('curves')}?{urlencode(given)}"

    common = {"page": page, "runs": runs, "link": link, "query": query, "queries": queries}
    try:
        try:
            visit = _visit(runs, query)
            return render(f"view/{page}.html", **common, **PAGES[page](visit), visit=visit), 200
        except InputError as error:
            visit = _visit(runs, _valid_part(runs, query))
            return render(f"view/{page}.html", **common, error=str(error), visit=visit), 400
    except (duckdb.Error, ArrowException, OSError) as error:
        message = (
            f"The run's files could not be read: {first_line(error)} If the run was just resumed, reload the page."
        )
        return render("view/base.html", **common, error=message), 500


def _visit(runs: list[Run], query: dict[str, Any]) -> Visit:
    address = Address(**{key: value for key, value in query.items() if key in Address.model_fields})
    form = queries.Filter(**{key: value for key, value in query.items() if key not in Address.model_fields})
    return Visit(runs, address, form)


def _valid_part(runs: list[Run], query: dict[str, Any]) -> dict[str, Any]:
    """Return the query without its bad values. That is enough to draw the page's form again."""
    valid = {}
    for key, value in query.items():
        with suppress(InputError):
            _visit(runs, {key: value})
            valid[key] = value
    return valid
