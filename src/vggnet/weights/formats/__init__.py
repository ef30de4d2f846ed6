"""Weight files: one module or package for each format, which reads it, writes it, or does both.

    native      our own model file                   read and written
    pytorch     state dicts                          read, and written for torchvision
    keras       .h5, .weights.h5 and .keras          read
    caffe       .caffemodel                          read
    onnx        ONNX graphs                          written

They share `detect`, which tells a file's format from its first bytes; `assembly`, which builds a `Model` from another
library's layers; and `tensor_file`, the safetensors container, which also holds state dicts and checkpoints.

A new format is one new module here, which imports its library only when it is used.

- To read it, give the module `read(path, stated) -> Model`, where `stated` is the input that the user named, if any.
  `caffe` is the shortest example. In `detect`, add a branch to `_identify` and its name to the last refusal there, and
  remove any row of `NOT_WEIGHTS` that refuses it. Add its extension to `WEIGHT_FORMATS` in utils/files.py.
- To write it, give the module `write(model, path, float16)`, and add a row to `WRITERS` in weights/export.py.
- List it above, and in docs/reference/other-libraries.md or docs/reference/export.md.
"""
