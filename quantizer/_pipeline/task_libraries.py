"""What MediaPipe Tasks and the Task Library expect of a model that has their metadata."""

from quantizer._formats.metadata import input_normalizations
from quantizer._graph import Model
from quantizer._numerics import DType
from quantizer._planning import Plan
from quantizer._recipes.choices import Pin

_SLACK = 0.1  # Of the range of pixels, by which the data may leave it.


def suit_task_libraries(model: Model, plan: Plan) -> None:
    """They normalize a float input as the metadata says, but give a uint8 input the pixels as they are.

    So the input's scale and zero point must be that normalization, whatever calibration saw.
    """
    settings, inputs = plan.settings, model.graphs[0].inputs
    stated = {inputs[at]: each for at, each in input_normalizations(model).items() if at < len(inputs)}
    images = {t: each for t, each in stated.items() if t in plan.observed and len(t.shape) == 4}
    may_go_there = images and settings.target.uses_xnnpack
    if may_go_there and settings.input_type not in (DType.FLOAT32, DType.UINT8):
        text = f"MediaPipe Tasks refuse an {settings.input_type} input: for them, use --input-type uint8"
        plan.warn("not-for-mediapipe", text)
    if may_go_there and settings.output_type.is_integer and len(model.graphs[0].outputs) > 1:
        text = "MediaPipe's FaceDetector reads only float outputs: for it, use --output-type float32"
        plan.warn("not-for-mediapipe", text)
    for tensor, (means, stds) in images.items() if settings.input_type is DType.UINT8 else ():
        mean, std, (low, high) = means[0], stds[0], plan.range_of(tensor)
        is_simple = len(set(means)) == len(set(stds)) == 1 and 0 <= mean <= 255 and std > 0
        if is_simple and low * std + mean >= -255 * _SLACK and high * std + mean <= 255 * (1 + _SLACK):
            plan.choices.pins.setdefault(tensor, Pin(1 / std, round(mean), "input"))
        else:
            cause = "the data does not follow it" if is_simple else "no one scale and zero point can hold it"
            plan.warn(
                "not-for-mediapipe",
                f"the uint8 input {tensor.name!r} does not take raw pixels, as task libraries expect: the "
                f"metadata states a normalization, but {cause}. For them, use --input-type float32",
            )
