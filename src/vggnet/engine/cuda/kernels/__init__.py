"""Code that Triton compiles. Maps are stored channels last, sums are float32, and offsets have 64 bits."""
