"""What `--task` takes. The command needs these names before NumPy is loaded."""

TASKS = ("detection", "segmentation", "keypoints", "embedding", "image", "language", "none")
HEADS = ("yolov5", "yolov8", "yolov10", "yolox", "ssd")  # Of detectors.
