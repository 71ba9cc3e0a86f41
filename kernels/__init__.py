"""Triton kernels, and the plain functions that choose their tiles.

Each pass has a planner that turns sizes and strides into a `launch.Plan`: a list of kernel launches and
the scratch buffers between them. `fsconv.backends.gpu` caches the plans and runs them.
"""
