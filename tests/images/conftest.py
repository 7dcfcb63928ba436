from functools import cache

import pytest

from tests.support.vision_models import save_vlm


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model of this type."""
    return cache(lambda model_type="idefics3": save_vlm(tmp_path_factory.mktemp(model_type), model_type))
