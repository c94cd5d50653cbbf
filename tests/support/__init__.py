"""Builders and judges for the tests. They use LiteRT and the `tflite` parser, never our own code."""
