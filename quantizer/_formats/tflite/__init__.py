"""The TFLite flatbuffer."""
