"""Spreads samples over threads, processes or a Dask cluster."""
