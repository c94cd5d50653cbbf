"""What the commands and the API tell their user."""

from quantizer._reporting.inspection import Inspection, inspect_model
from quantizer._reporting.report import FallbackOperator, OutputFidelity, Report

__all__ = ["FallbackOperator", "Inspection", "OutputFidelity", "Report", "inspect_model"]
