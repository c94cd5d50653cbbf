"""Object detectors: recognizing their heads, decoding their boxes, and scoring those."""
