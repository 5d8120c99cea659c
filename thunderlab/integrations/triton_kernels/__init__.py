"""A launch of the user's own Triton kernel is a node of the trace. Nothing here imports Triton."""

from thunderlab.integrations.triton_kernels import launch_rules  # noqa: F401
