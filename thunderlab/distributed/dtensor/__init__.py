"""DTensor, traced down to its local tensors and collectives.

This package is imported only once the program has imported `torch.distributed.tensor`.
"""

from thunderlab.distributed.dtensor import rules  # noqa: F401
from thunderlab.distributed.dtensor.operators import DTensors

__all__ = ["DTensors"]
