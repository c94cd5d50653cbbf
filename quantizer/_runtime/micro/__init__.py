"""What a model asks of tflite-micro: its arena, and the operators to register."""
