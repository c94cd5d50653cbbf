"""How much of the float model's boxes a quantized detector keeps, for the judge."""

from collections.abc import Sequence

from quantizer._data import Sample
from quantizer._evaluation.detection.average_precision import Matches, match_boxes, mean_average_precision
from quantizer._evaluation.detection.detectors import Detector, UserDecoded
from quantizer._evaluation.errors import decibels
from quantizer._evaluation.kinds import Loss
from quantizer._evaluation.results import BoxFigures
from quantizer._evaluation.runner import have_same_shapes, single_samples
from quantizer._evaluation.uncertainty import estimate, resamplings
from quantizer._numerics import Array

# Limits for the SQNR of the boxes, which on a few dozen photos is far steadier than their mAP.
_RUINED_DB, _REPAIRED_DB, _GOOD_DB = 4.0, 7.0, 12.0
_FEWEST_BOXES = 8  # With fewer, the tensors tell more.


class BoxTally:
    def __init__(self, detector: Detector) -> None:
        self.detector, self._fits = detector, True
        self._matches: list[Matches] = []
        self._signal = self._noise = 0.0

    def add(self, sample: Sample, wanted: Sequence[Array], got: Sequence[Array]) -> None:
        detector = self.detector
        self._fits &= isinstance(detector, UserDecoded) or have_same_shapes(sample, wanted, got)
        for ours, theirs in zip(single_samples(sample, wanted), single_samples(sample, got), strict=True):
            self._fits = self._fits and detector.fits(ours)
            if self._fits:
                signal, noise = detector.energy(ours, theirs)
                self._signal, self._noise = self._signal + signal, self._noise + noise
                self._matches.append(match_boxes(detector.boxes(theirs), detector.boxes(ours).confident()))

    def figures(self) -> BoxFigures | None:
        """None if the float model finds next to nothing, or is no detector after all."""
        count = sum(len(each.true_classes) for each in self._matches)
        if not self._fits or count < _FEWEST_BOXES:
            return None
        images = len(self._matches)
        map50 = estimate("map50", mean_average_precision(self._matches, resamplings(images))[0], images)
        return BoxFigures(
            head=self.detector.name,
            float_boxes=count,
            map50=map50.value,
            map50_interval=map50.interval,
            sqnr_db=round(decibels(self._signal, self._noise), 2),
        )


def box_loss(figures: BoxFigures) -> Loss:
    text = f"has an mAP50 of only {figures.map50:.0f} on the float model's boxes, at {figures.sqnr_db:.0f} dB"
    # A few boxes must be worse to count.
    allowance = decibels(1 + 2 * _FEWEST_BOXES / figures.float_boxes, 1)
    return Loss(
        figures.sqnr_db + allowance - _REPAIRED_DB,
        text,
        slack_db=_REPAIRED_DB - _RUINED_DB,
        good_db=_GOOD_DB - _REPAIRED_DB,
    )
