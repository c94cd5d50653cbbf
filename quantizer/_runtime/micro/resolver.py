"""The calls that give a MicroMutableOpResolver the kernels of some operators."""

from collections.abc import Iterable

# The others are the schema's names in camel case.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "CUSTOM:TFLite_Detection_PostProcess": "DetectionPostprocess",
    "CUSTOM:CIRCULAR_BUFFER": "CircularBuffer",
    "CUSTOM:ethos-u": "EthosU",
}


def resolver_calls(operators: Iterable[str]) -> list[str]:
    return [_call(operator) for operator in operators]


def _call(operator: str) -> str:
    if operator.startswith("CUSTOM:") and operator not in _METHODS:
        return f'AddCustom("{operator.partition(":")[2]}", ...)'
    return f"Add{_METHODS.get(operator) or operator.title().replace('_', '')}()"
