"""When a language model has lost too much.

The SQNR of logits says little: adding one number to a whole row changes no probability, and most of the row
is words that the model has ruled out. So they are judged by KL divergence and perplexity.
"""

import math

import numpy as np

from quantizer._evaluation.errors import decibels
from quantizer._evaluation.kinds import Loss
from quantizer._evaluation.language import TokenSums, perplexity, total
from quantizer._evaluation.results import OutputErrors, TokenFigures
from quantizer._evaluation.uncertainty import SqnrSpread, estimate, resamplings
from quantizer._text import shorten

# In nats. Good files of 4 bits raise the perplexity by 10 to 30%, and one that has doubled it is broken.
_RUINING_RISE, _RUINING_KL = math.log(1.6), 0.6
_WORTH_A_REPAIR = 0.1  # With 8 bits. Whoever asks for 4 expects to lose more, and wants the small file.
_REPAIRED_DB = 3.0  # A repair aims at half of the loss that called for it.


class LanguageTally:
    """Of one signature's logits."""

    def __init__(self, name: str, signature: str | None, *, has_int4: bool) -> None:
        self._name, self._signature, self._has_int4 = name, signature, has_int4
        self.samples: list[TokenSums] = []
        self._worst = (-1.0, 0.0, "")

    def add(self, label: str, sums: TokenSums) -> float:
        """Gives this sample's SQNR."""
        sqnr_db = decibels(sums.signal, sums.noise)
        if sums.places:
            self.samples.append(sums)
            self._worst = max(self._worst, (sums.kl / sums.places, sqnr_db, label))
        return sqnr_db

    def findings(self) -> tuple[OutputErrors, list[Loss]]:
        whole, spread = total(self.samples), SqnrSpread()
        for each in self.samples:
            spread.add(each.signal, each.noise)
        tokens = self._figures(whole) if whole.targets else None
        loss, sqnr_db = self._loss(whole, tokens), round(decibels(whole.signal, whole.noise), 2)
        errors = OutputErrors(
            name=self._name,
            signature=self._signature,
            kind="tokens",
            agreement=round(100 * whole.agreed / whole.places, 2),
            kl=round(whole.kl / whole.places, 5),
            tokens=tokens,
            sqnr_db=sqnr_db,
            least_sqnr_db=sqnr_db,
            sqnr_interval=spread.interval(),
            cosine=round(float(np.mean(list(map(_cosine, self.samples)))), 6),
            mean_error=whole.error / whole.values,
            max_error=whole.largest_error,
            weak_slices=[],
            worst_sample=self._worst[2],
            worst_sqnr_db=round(self._worst[1], 2),
            ruin=f"{shorten(self._name)!r} {loss.text}" if loss.is_ruin else None,
        )
        return errors, [loss]

    def _figures(self, whole: TokenSums) -> TokenFigures:
        rows = np.array(
            [(each.loss - each.float_loss, each.targets) for each in self.samples if each.targets]
        )
        added, targets = (resamplings(len(rows)) @ rows).T
        rise = estimate("perplexity", 100 * (perplexity(added / targets) - 1), len(rows), is_drop=True)
        return TokenFigures(
            count=round(whole.targets),
            float_perplexity=round(float(perplexity(whole.float_loss / whole.targets)), 3),
            perplexity=round(float(perplexity(whole.loss / whole.targets)), 3),
            rise=rise.value,
            rise_interval=rise.interval,
        )

    def _loss(self, whole: TokenSums, tokens: TokenFigures | None) -> Loss:
        kl, agreement = whole.kl / whole.places, 100 * whole.agreed / whole.places
        text = f"picks the float model's token {agreement:.0f}% of the time, with a KL divergence of {kl:.2f}"
        rise = 0.0
        # On random or foreign tokens, the float model does no better than guessing and has nothing to lose.
        if tokens and tokens.float_perplexity < whole.values / whole.places:
            rise = max((whole.loss - whole.float_loss) / whole.targets, 0)
            text = (
                f"has a perplexity of {tokens.perplexity:.1f} for {tokens.float_perplexity:.1f}, and {text}"
            )
        to_ruin = min(decibels(_RUINING_KL, kl), decibels(_RUINING_RISE, rise))
        margin = to_ruin if self._has_int4 else decibels(_WORTH_A_REPAIR, max(kl, rise))
        return Loss(margin, text, slack_db=to_ruin - margin, good_db=_REPAIRED_DB)


def _cosine(sums: TokenSums) -> float:
    energy = sums.signal + 2 * sums.product + sums.noise
    lengths = math.sqrt(max(sums.signal * energy, 0))
    return min((sums.signal + sums.product) / lengths, 1.0) if lengths else float(sums.noise == 0)
