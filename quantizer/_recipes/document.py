"""What a recipe file may hold. The JSON Schema is generated from these classes."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from quantizer._numerics.statistics import RangeMethod
from quantizer._recipes.wording import did_you_mean
from quantizer._schemes import Granularity, SchemeName

if TYPE_CHECKING:
    LayerType = str
else:
    LayerType = Literal[SchemeName, "float32"]
Names = str | Annotated[list[str], Field(min_length=1)]

_SYNONYMS = {
    "float": "float32",
    "fp32": "float32",
    "float16": "fp16",
    "per-channel": "channel",
    "per-layer": "layer",
    "per-tensor": "layer",
    "tensor": "layer",
}


def _as_keyword(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("_", "-")
    return _SYNONYMS.get(word, word)


ANY_CASE = BeforeValidator(_as_keyword)


class Table(BaseModel):
    """Takes keys in any letter case, and refuses those that it does not know."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
    other_spellings: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        cleaned = {}
        for written, value in table.items():
            key = str(written).lower().replace("-", "_")
            key = cls.other_spellings.get(key, key)
            if key not in cls.model_fields:
                hint = did_you_mean(key, cls.model_fields) or f"The keys are {', '.join(cls.model_fields)}."
                raise ValueError(f"there is no key {written!r}. {hint}")
            if key in cleaned:
                raise ValueError(f"{key} is given twice")
            cleaned[key] = value
        return cleaned


class Rule(Table):
    """Selects the layers that fit all of its selectors, and sets something on them."""

    other_spellings = {"scheme": "type", "names": "name", "op": "operator", "operators": "operator"}

    name: Names | None = Field(default=None, description="Names of layers or inputs, taken literally.")
    glob: Names | None = Field(default=None, description="Patterns of names, with *, ? and [a-z].")
    operator: Names | None = Field(default=None, description="Operator types, such as CONV_2D.")
    occurrence: int | None = Field(
        default=None, ge=1, description="Only the Nth layer that has this very name."
    )

    type: Annotated[LayerType, ANY_CASE] | None = None
    granularity: Annotated[Granularity, ANY_CASE] | None = Field(default=None, description="Of the weights.")
    block_size: int | None = Field(default=None, ge=1, description="Of w4 weights.")
    ranges: Annotated[RangeMethod, ANY_CASE] | None = Field(
        default=None, description="For the layer's output."
    )
    scale: float | None = Field(
        default=None, ge=1e-30, le=1e30, description="Pins the parameters of the output."
    )
    zero_point: int | None = Field(default=None, ge=-128, le=255, description="With scale. The default is 0.")

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.name is None and self.glob is None and self.operator is None:
            raise ValueError("it selects nothing: give name, glob or operator")
        if self.zero_point is not None and self.scale is None:
            raise ValueError("zero_point needs a scale")
        if not (self.sets_layers or self.ranges or self.scale):
            raise ValueError("it sets nothing: give type, granularity, block_size, ranges or scale")
        if self.occurrence and not isinstance(self.name, str):
            raise ValueError("occurrence needs a single name")
        if self.granularity and self.block_size:
            raise ValueError("give granularity or block_size, not both")
        return self

    @property
    def sets_layers(self) -> bool:
        return bool(self.type or self.granularity or self.block_size)


class Recipe(Table):
    """Choices for single layers. Where rules overlap, the later one wins."""

    other_spellings = {"rules": "rule", "layer": "rule", "layers": "rule"}

    version: Literal[1] = 1
    scheme: Annotated[SchemeName, ANY_CASE] | None = Field(
        default=None, description="Unless --scheme is given."
    )
    granularity: Annotated[Granularity, ANY_CASE] | None = Field(default=None, description="Likewise.")
    rule: list[Rule] = []
