"""Programs in C++ and other languages, on lockstep's stand-in library and on onnxruntime's."""
