"""Export a PyTorch model from Hugging Face's hub as a float TFLite file, which `quantize` then takes.

litert-torch pins an older LiteRT than the quantizer needs, so give it an environment of its own:

    pip install litert-torch transformers
    python examples/export_pytorch.py vision microsoft/resnet-50 resnet
    python examples/export_pytorch.py embedder sentence-transformers/all-MiniLM-L6-v2 minilm
    python examples/export_pytorch.py language distilbert/distilgpt2 gpt2

docs/from-pytorch.md goes on from there.
"""

import sys
from pathlib import Path

import litert_torch
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer


class Classifier(torch.nn.Module):
    """Takes images with the channels last, as a camera gives them and as LiteRT computes."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
        self.inputs = {"image": torch.zeros(1, 224, 224, 3)}

    def forward(self, image):
        return self.model(image.permute(0, 3, 1, 2)).logits


class Embedder(torch.nn.Module):
    """The pooling goes into the file, so that the vector that you use is what gets judged."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name, dtype=torch.float32)
        self.inputs = {key: torch.ones(1, 64, dtype=torch.int32) for key in ("input_ids", "attention_mask")}

    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        total = (states * attention_mask.unsqueeze(2).float()).sum(dim=1)
        return torch.nn.functional.normalize(total)


class Language(torch.nn.Module):
    """Scores a whole window at once, without a KV cache."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
        self.inputs = {"input_ids": torch.ones(1, 128, dtype=torch.int32)}

    def forward(self, input_ids):
        return self.model(input_ids).logits


KINDS = {"vision": Classifier, "embedder": Embedder, "language": Language}


def main(kind: str, name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    module = KINDS[kind](name).eval()
    # Given by keyword, the inputs keep their names.
    litert_torch.convert(module, sample_kwargs=module.inputs).export(str(folder / "model.tflite"))
    if kind != "vision":
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in KINDS:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
