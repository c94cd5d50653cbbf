import pytest


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(tmp_path_factory):
    """Tests neither fill the user's cache nor profit from it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTIZER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
