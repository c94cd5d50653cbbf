"""The public functions and classes. `quantizer` itself exports them."""
