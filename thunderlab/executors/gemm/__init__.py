"""Runs matmuls, attention and convolutions on the CPU with autotuned kernels."""

from thunderlab.executors.gemm.executor import GemmExecutor

EXECUTOR = GemmExecutor()
