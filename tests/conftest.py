import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """What is imported by now, such as TensorFlow, would be walked by every full garbage collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(tmp_path_factory):
    """Tests neither fill the user's cache nor profit from it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTIZER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
