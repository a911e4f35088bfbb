"""The cases, at sizes that real models give each operator."""

from benchmarks.operators.cases import (
    classical,
    control,
    elementwise,
    moving,
    other_data,
    other_forms,
    other_shapes,
    other_types,
    products,
    quantized,
    reducing,
    selecting,
    small_axes,
    vision,
)

FAMILIES = (
    *(elementwise, moving, reducing, selecting, vision, products, quantized, control, classical),
    *(other_shapes, other_types, other_data, other_forms, small_axes),
)
CASES = {case.name: case for module in FAMILIES for case in module.cases()}

# The operators that have no case, by the reason.
LEFT_OUT = {
    "It only describes or wraps a tensor": [
        *("Constant", "Shape", "Size", "Optional", "OptionalGetElement", "OptionalHasElement"),
    ],
    "Models give it constants only, so it is computed while compiling": ["MelWeightMatrix"],
    "It reads a map, which is no tensor": ["CastMap", "DictVectorizer"],
    "onnxruntime does not have it": [
        *("DequantizePacked", "Expm1", "FlexAttention", "ImageDecoder", "Log1p"),
        "ms.SimplifiedLayerNormalization",
        *("EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT", "TRTBatchedNMS"),
        *("MultiscaleDeformableAttnPlugin_TRT", "MMCVMultiScaleDeformableAttention"),
    ],
}
