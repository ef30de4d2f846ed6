"""The CUDA back end: each stage is one Triton kernel, or cuDNN's convolution and then one. It imports PyTorch."""
