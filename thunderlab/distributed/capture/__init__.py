"""Capture rules for `torch.distributed` and its wrappers. Importing this registers them."""

from thunderlab.distributed.capture import (
    collective_rules,  # noqa: F401
    dtensor_gradients,  # noqa: F401
    dtensor_rules,  # noqa: F401
    functional_collectives,  # noqa: F401
    wrapper_rules,  # noqa: F401
)
