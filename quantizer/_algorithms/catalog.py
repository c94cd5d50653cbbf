"""Every accuracy method, in the order in which they are tried."""

from quantizer._algorithms.attention_centring import ATTENTION_CENTRING
from quantizer._algorithms.bias_correction import BIAS_CORRECTION, NEW_BIASES
from quantizer._algorithms.box_decoding import BOX_DECODING
from quantizer._algorithms.cross_layer_equalization import CROSS_LAYER_EQUALIZATION
from quantizer._algorithms.gated_activations import GATED_ACTIVATIONS
from quantizer._algorithms.gptq import GPTQ
from quantizer._algorithms.least_squares import LEAST_SQUARES
from quantizer._algorithms.lstm_rounding import LSTM_ROUNDING
from quantizer._algorithms.mse_clipping import MSE_CLIPPING
from quantizer._algorithms.narrow_islands import NARROW_ISLANDS
from quantizer._algorithms.outlier_neurons import OUTLIER_NEURONS
from quantizer._algorithms.per_tensor_scales import PER_TENSOR_SCALES
from quantizer._algorithms.pool_scales import POOL_SCALES
from quantizer._algorithms.range_headroom import RANGE_HEADROOM
from quantizer._algorithms.residual_streams import RESIDUAL_STREAMS
from quantizer._algorithms.smoothquant import SMOOTHQUANT

ALGORITHMS = [
    LSTM_ROUNDING,
    RANGE_HEADROOM,
    BOX_DECODING,  # A coarse head would hide what the other methods gain.
    BIAS_CORRECTION,  # Early, and anew in every later trial: the error of the biases would hide all others.
    NEW_BIASES,
    POOL_SCALES,
    RESIDUAL_STREAMS,
    OUTLIER_NEURONS,
    CROSS_LAYER_EQUALIZATION,
    GATED_ACTIVATIONS,
    SMOOTHQUANT,
    ATTENTION_CENTRING,  # Behind those, whose noise would hide its gain.
    MSE_CLIPPING,
    BOX_DECODING,  # If it was left out, since their noise hid its own gain.
    LEAST_SQUARES,
    GPTQ,
]

# These give up accuracy for time or memory, where the target's prices say that it pays.
ECONOMIES = [*NARROW_ISLANDS, *PER_TENSOR_SCALES]
