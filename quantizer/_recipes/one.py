"""The JSON layer configuration of ONE's `one-quantize --quant_config`."""

from collections import Counter
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from quantizer._recipes.document import ANY_CASE, LayerType, Recipe, Rule, Table
from quantizer._schemes import Granularity, SchemeName

_NameList = Annotated[list[str], Field(min_length=1)]


class OneRule(Table):
    name: str | None = None
    names: _NameList | None = None
    alternate: dict[str, _NameList] = Field(default_factory=dict)
    dtype: Annotated[LayerType, ANY_CASE]
    granularity: Annotated[Granularity, ANY_CASE] | None = None

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if not self.own_names:
            raise ValueError("it needs name or names")
        return self

    @property
    def own_names(self) -> list[str]:
        return ([] if self.name is None else [self.name]) + (self.names or [])


class Configuration(Table):
    default_quantization_dtype: Annotated[SchemeName, ANY_CASE] | None = None
    default_granularity: Annotated[Granularity, ANY_CASE] | None = None
    layers: list[OneRule] = Field(default_factory=list)
    model_path: Any = None  # ONE's own tools write it, and nothing reads it.

    @model_validator(mode="after")
    def _names_each_layer_once(self) -> Self:
        counts = Counter(name for layer in self.layers for name in layer.own_names)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"the layer {repeated[0]!r} is listed twice")
        return self

    def as_recipe(self) -> Recipe:
        rules = [
            Rule(name=layer.own_names, type=layer.dtype, granularity=layer.granularity)
            for layer in self.layers
        ]
        return Recipe(
            scheme=self.default_quantization_dtype, granularity=self.default_granularity, rule=rules
        )

    def alternates(self) -> dict[int, list[list[str]]]:
        """Other complete lists of names, by the position of their rule."""
        return {at: list(layer.alternate.values()) for at, layer in enumerate(self.layers) if layer.alternate}


def is_configuration(table: dict[str, Any]) -> bool:
    """Ours may be written as JSON too. ONE's has keys of its own, or layers with a `dtype`."""
    lowered = {str(key).lower(): value for key, value in table.items()}
    layers = lowered.pop("layers", None)
    keys = (
        {str(key).lower() for each in layers if isinstance(each, dict) for key in each}
        if isinstance(layers, list)
        else set()
    )
    return "dtype" in keys or any(key in Configuration.model_fields for key in lowered)
