"""The graphs that a model can be prepared into. Targets and int16 each have rewrites of their own."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from quantizer import _graph
from quantizer._calibration.fingerprint import Fingerprint, fingerprint
from quantizer._errors import ModelError
from quantizer._files import StrPath
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.observing import BYTES_FOR_OBSERVING, bytes_to_observe
from quantizer._pipeline.preparation import prepare
from quantizer._pipeline.settings import default_target
from quantizer._planning import FALLBACKS, SCHEMES, Settings
from quantizer._targets import BUILT_IN, Target, load_target

Forms = dict[Fingerprint, _graph.Model]


def prepared_forms(loaded: ModelFile, target: StrPath | None) -> tuple[Forms, list[str]]:
    """Each distinct one once, for one target or for the built-in ones.

    They run side by side, so a large model gets those of the first targets only. The others' names come back.
    """
    usual = default_target(loaded.module.format)
    first, *others = dict.fromkeys([usual, *BUILT_IN]) if target is None else [target]
    forms = _forms_for(loaded, load_target(first))
    for at, name in enumerate(others):
        with suppress(ModelError):  # Quantizing for that target will say why it cannot take the model.
            more = _forms_for(loaded, load_target(name)) | forms
            if len(more) > len(forms) and bytes_to_observe(more.values()) > BYTES_FOR_OBSERVING:
                return forms, list(map(str, others[at:]))
            forms |= more
    return forms, []


def _forms_for(loaded: ModelFile, target: Target) -> Forms:
    prepared = (prepare(loaded, settings) for settings in _settings_that_differ(target))
    return {fingerprint(form): form for form in prepared}


def _settings_that_differ(target: Target) -> Iterator[Settings]:
    """In what `prepare` reads. The weight schemes need no ranges."""
    seen = set()
    for name, fallback in product(target.schemes, FALLBACKS.values()):
        settings = Settings(fallback=fallback, scheme=SCHEMES[name], target=target)
        key = settings.scheme.activations, settings.widest
        if settings.scheme.needs_data and key not in seen:
            seen.add(key)
            yield settings
