"""The accuracy methods, one to a file."""
