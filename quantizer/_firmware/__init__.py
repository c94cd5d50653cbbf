"""Compiles a model into an object file for a microcontroller or an application processor."""
