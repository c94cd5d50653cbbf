"""Text as data: from files or strings, through a tokenizer, to the inputs of a model."""
