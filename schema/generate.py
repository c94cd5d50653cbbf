"""Rewrites the JSON Schemas in this folder from the classes that they describe."""

import json
from pathlib import Path

from pydantic import TypeAdapter

import quantizer


def schemas() -> dict[str, str]:
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **TypeAdapter(quantizer.Report).json_schema(),
    }
    return {"report.schema.json": json.dumps(schema, indent=2) + "\n"}


if __name__ == "__main__":
    for name, text in schemas().items():
        Path(__file__).with_name(name).write_text(text)
