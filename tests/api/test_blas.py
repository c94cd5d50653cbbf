import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import quantizer
from quantizer._parallel import blas
from tests.support.tuning import uneven_block


def threads():
    return [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]


@pytest.mark.parametrize(("most_weights", "expected"), [(10**6, 1), (10, 2)])
def test_only_a_large_model_gets_the_threads_of_blas(most_weights, expected, monkeypatch):
    if not threads():
        pytest.skip("this BLAS has no setting for its threads")
    monkeypatch.setattr(blas, "_MOST_WEIGHTS", most_weights)
    (net, model), seen = uneven_block(), []

    def samples():
        quantizer.quantize(model, net.samples(), effort="fast")  # One that ends in between restores nothing.
        seen.append(min(threads()))
        yield from net.samples()

    with threadpool_limits(2, "blas"):
        quantizer.quantize(model, samples(), effort="fast")
        assert (seen, min(threads())) == ([expected], 2)
