bool sparse_backward(const SparseBackward&, const Geometry&, int) { return false; }
