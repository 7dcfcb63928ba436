"""Render the HTML templates of the report and of `grpo view`. Every value is escaped, so text stays text."""

import json
from functools import cache, partial
from typing import Any

import jinja2

from grpo.console import number, printable
from grpo.reporting.logs import weigh_differently, without_folder


def render(template: str, **values: Any) -> str:
    """Render a template, which is named by its path in the package, such as `reporting/report.html`."""
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("grpo", "."),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["number"] = number
    environment.filters["json"] = partial(json.dumps, ensure_ascii=False)
    environment.filters["without_folder"] = without_folder
    environment.globals["weigh_differently"] = weigh_differently
    return environment
