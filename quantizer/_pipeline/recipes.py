"""Recipes, for the functions that quantize. Without one, nothing here loads pydantic."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantizer import _graph
from quantizer._files import StrPath
from quantizer._recipes import Choices

RecipeSource = StrPath | Mapping[str, Any]


class Recipe:
    """Read and checked at once, so that a fault shows before any work. None is a recipe with no rules."""

    def __init__(self, source: RecipeSource | None) -> None:
        self.files = [Path(source)] if isinstance(source, str | os.PathLike) else []
        self.is_given, self._loaded = source is not None, None
        if source is not None:
            from quantizer._recipes.reading import read_recipe

            self._loaded = read_recipe(source)
        # For the whole model, where the caller gives none.
        self.scheme: str | None = self._loaded.content.scheme if self._loaded else None
        self.granularity: str | None = self._loaded.content.granularity if self._loaded else None

    def choices(self, original: _graph.Model, prepared: _graph.Model) -> Choices:
        if self._loaded is None:
            return Choices()
        from quantizer._recipes.layers import Layers
        from quantizer._recipes.resolving import resolve

        return resolve(self._loaded, Layers(original, prepared))

    def text_with(
        self, types: Mapping[_graph.Node, str], original: _graph.Model, prepared: _graph.Model
    ) -> str:
        """This recipe and a rule for each of some nodes of `prepared`, which must not be quantized yet."""
        from quantizer._recipes.layers import Layers
        from quantizer._recipes.reading import read_recipe
        from quantizer._recipes.resolving import rules_for
        from quantizer._recipes.writing import recipe_text

        layers, loaded = Layers(original, prepared), self._loaded or read_recipe({})
        return recipe_text(
            types, layers, loaded.content.model_copy(update={"rule": rules_for(loaded, layers)})
        )


def open_recipe(source: RecipeSource | Recipe | None) -> Recipe:
    return source if isinstance(source, Recipe) else Recipe(source)
