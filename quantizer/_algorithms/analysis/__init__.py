"""What the accuracy methods find out about a graph before they edit it."""
