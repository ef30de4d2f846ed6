"""The Triton kernels. Maps are stored channels last, accumulators are float32, and offsets have 64 bits."""
