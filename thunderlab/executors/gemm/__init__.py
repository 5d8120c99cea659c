"""Runs matrix products, attention and convolutions on the CPU in the way measured fastest."""

from thunderlab.executors.gemm.executor import GemmExecutor

EXECUTOR = GemmExecutor()
