"""Back-to-back GEMMs: a 1x1 or dense layer in the launch of the convolution or GEMM before it."""
