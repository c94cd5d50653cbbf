"""Ways into the planner."""

from dataclasses import replace
from functools import partial

import quantizer
from quantizer._algorithms.candidate import Candidate, build
from quantizer._calibration import Calibrator, choose_ranges, watched_tensors
from quantizer._data import Sample
from quantizer._graph import entry_points
from quantizer._pipeline.preparation import prepare
from quantizer._pipeline.settings import choose_settings
from quantizer._planning import Plan, Settings
from quantizer._targets import load_target

# LiteRT's own kernels, without the forms that are chosen for XNNPACK's sake.
NO_DELEGATE = replace(load_target("litert"), delegate="none")


def best_result(*arguments, **options):
    """For tests that judge the file themselves, and may have too few samples or a model made to be ruined."""
    try:
        return quantizer.quantize(*arguments, **options)
    except quantizer.AccuracyError as error:
        return error.result


# The planner alone. The accuracy methods would change the parameters that the tests look at.
quantize_fast = partial(best_result, effort="fast")


def calibrate(model, samples, method):
    """The ranges of a model as it is, with one method for every tensor."""
    methods = [method] * len(watched_tensors(model))
    calibrator = Calibrator(model, methods)
    for sample in samples:
        calibrator.add(sample)
    return choose_ranges(model, calibrator.take(), methods)


def calibrated(model, samples, settings=None):
    settings = settings or Settings()
    graphs = prepare(quantizer.load(model)._file, settings)
    (entry,) = entry_points(graphs)
    observed = calibrate(graphs, [Sample("", entry, arrays) for arrays in samples], "minmax")
    return graphs, Plan(settings, observed)


def built(model, samples, **options):
    """The file and the plan that the rules alone give. Nothing measures or repairs them."""
    graphs, plan = calibrated(model, samples, choose_settings(**options))
    file = build(Candidate(graphs, plan))
    return bytes(file.content), file.plan
