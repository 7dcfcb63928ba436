import re
from html import unescape

import pytest
from starlette.testclient import TestClient

from grpo.view.server import make_app
from tests.support.written_runs import write_learning_run


@pytest.fixture(scope="session")
def hacked(tmp_path_factory):
    """Its folder has a name that a glob, or a reader of partitions, would take for more than a name."""
    path = tmp_path_factory.mktemp("view") / "reward=[1]"
    return write_learning_run(path, hack="indeed", group_metrics_by="task").path


class Browser:
    def __init__(self, folders, scratch):
        self.client = TestClient(make_app(list(folders), scratch, "sesame"), base_url="http://127.0.0.1:8400")
        self.client.cookies.set("grpo-view-8400", "sesame")

    def html(self, page, status=200, /, **query):
        response = self.client.get(f"/{page}", params=query)
        assert response.status_code == status, response.text[-600:]
        return response.text.partition("</nav>")[2]

    def text(self, page, status=200, /, **query):
        return " ".join(unescape(re.sub("<[^>]*>", "", self.html(page, status, **query))).split())


@pytest.fixture
def view(tmp_path_factory):
    return lambda *folders: Browser(folders, tmp_path_factory.mktemp("scratch"))
