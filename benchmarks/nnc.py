"""The ISO neural network codec (Fraunhofer HHI's nncodec), in the place of Fedling's encoder.

    pip install --no-deps --target NNC nncodec==2.1.3 && pip install matplotlib
    PYTHONPATH=NNC python benchmarks/traffic.py FASHION CIFAR OUT nnc

It gets error feedback, dependent quantization, row skipping and temporal contexts. Its sizes are
those of real bitstreams, and the fleet then carries what they decode to, exactly.
"""

import sys
from collections.abc import Sequence
from unittest.mock import MagicMock

from fedling.codec.encode import encode_exactly
from fedling.plan.format import TensorSpec, Weights

# Its adapters for whole models import large packages, and none of them codes a tensor.
sys.modules["nncodec.framework"] = MagicMock()

from nncodec import nnc  # noqa: E402


class Nnc:
    def __init__(self, qp: int) -> None:
        tools = dict.fromkeys(("use_dq", "row_skipping", "tca", "compress_differences"), True)
        self._options = {"qp": qp, "nonweight_qp": qp - 8, "bitstream_path": None, **tools}
        self._contexts: dict[int, dict] = {}

    def encode(
        self, delta: Weights, specs: Sequence[TensorSpec], *_unused: object
    ) -> tuple[int, bytes, Weights]:
        """Each sender has its own `specs`, which tells their contexts apart."""
        fresh = {"parameters": {}, "put_node_depth": {}, "device_id": 0, "parameter_id": {}}
        context = self._contexts.setdefault(id(specs), fresh)
        carried = {"approx_param_base": context, "update_base_param": True}
        stream = nnc.compress(delta, return_bitstream=True, **carried, **self._options)
        decoded = nnc.compress(delta, quantize_only=True, **self._options)
        residual = {name: delta[name] - decoded[name] for name in delta}
        return len(stream), encode_exactly(decoded, specs), residual
