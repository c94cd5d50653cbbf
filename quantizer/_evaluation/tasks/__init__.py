"""What a whole model is for, and the figures by which people measure that."""
