import numpy as np
import pytest

from tests.support.judges import LiteRT, sqnr
from tests.support.metadata import with_normalization
from tests.support.net import Net
from tests.support.planning import best_result

PIXELS = np.random.default_rng(0).integers(60, 200, (40, 8, 8, 3), dtype=np.uint8)  # Neither black nor white.


def classifier(mean, std, heads=1):
    net = with_normalization(Net(), mean, std)
    x = net.conv(net.input(1, 8, 8, 3), 8)
    return net.build(*(net.conv(x, 4) for _ in range(heads)))


def normalized(mean, std):
    return ((PIXELS - np.float32(mean)) / np.float32(std)).astype(np.float32)


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize(("mean", "std"), [([127.5], [127.5]), ([0, 0, 0], [255, 255, 255])])
def test_a_uint8_input_takes_raw_pixels(mean, std, effort):
    model, samples = classifier(mean, std), normalized(mean, std)
    result = best_result(model, samples, input_type="uint8", effort=effort)
    (wanted,), (got,) = LiteRT(model).raw([samples[:1]]), LiteRT(result.to_bytes()).raw([PIXELS[:1]])
    assert sqnr(wanted, got) > 30
    assert "not-for-mediapipe" not in result.report.warning_codes


@pytest.mark.parametrize(
    ("mean", "data_std", "options", "cause"),
    [
        ([127.5], 127.5, {"input_type": "int8"}, "refuse an int8 input"),
        ([127.5], 127.5, {"output_type": "uint8"}, "only float outputs"),
        ([120, 110, 100], 127.5, {"input_type": "uint8"}, "no one scale"),
        ([127.5], 50, {"input_type": "uint8"}, "the data does not follow it"),
    ],
)
def test_what_they_cannot_run_is_named(mean, data_std, options, cause):
    model, samples = classifier(mean, [127.5], heads=2), normalized(mean, data_std)
    result = best_result(model, samples, effort="fast", **options)
    assert cause in result.report.warnings[result.report.warning_codes.index("not-for-mediapipe")]
    assert sqnr(LiteRT(model).real([samples[:1]])[0], LiteRT(result.to_bytes()).real([samples[:1]])[0]) > 30
