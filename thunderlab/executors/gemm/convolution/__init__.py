"""Convolution and transposed convolution in one or two dimensions, and their gradients."""
