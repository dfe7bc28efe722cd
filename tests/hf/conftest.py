import pytest

from tests.hf import models


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("llama"))
