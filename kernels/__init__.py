"""The GPU kernels, in Triton and CUDA, and the plain functions that choose them and their tiles.

For each pass, `passes` turns sizes and strides into a `plan.Plan`: a list of kernel launches and the scratch
buffers between them. `compiler` builds a launch's binary, and `launcher` loads a plan and runs it.
`fsconv.backends.gpu` caches the loaded plans.
"""
