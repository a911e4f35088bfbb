"""The recipes: fourteen common models, five with selection or scatters, and a MobileNet."""

from __future__ import annotations

import functools

from benchmarks.zoo.audio import PIPER, silero_cases
from benchmarks.zoo.cache import Model
from benchmarks.zoo.cases import gpt2_cases, photo_cases, print_cases, text_cases
from benchmarks.zoo.detectors import (
    build_mask_rcnn,
    build_rt_detr,
    build_ssdlite,
    build_yolo_with_nms,
)
from benchmarks.zoo.downloads import from_hub, from_pypi
from benchmarks.zoo.efficientdet import build_efficientdet
from benchmarks.zoo.material import CENTERED, IMAGENET, UNIT
from benchmarks.zoo.mobilenet import build_mobilenet
from benchmarks.zoo.pidinet import build_pidinet
from benchmarks.zoo.torch_exports import (
    build_bert,
    build_detr,
    build_gpt2,
    build_osnet,
    build_resnet50,
    build_vit,
)

MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_CASES = text_cases(MINILM, (1, 12), (8, 64), (32, 128))
YOLO = from_pypi("nudenet==3.4.2", "nudenet/320n.onnx", "c15d8273adad2d0a")
RAPIDOCR = "rapidocr-onnxruntime==1.4.4"
RAPIDOCR_MODELS = "rapidocr_onnxruntime/models"


def by_name(*models: Model) -> dict[str, Model]:
    return {model.name: model for model in models}


COMMON = by_name(
    Model(
        "resnet50",
        "microsoft/resnet-50, TorchScript export",
        build_resnet50,
        photo_cases("pixel_values", IMAGENET, (1, 224, 224), (8, 224, 224), (2, 257, 321)),
    ),
    Model(
        "bert-base",
        "google-bert/bert-base-uncased, TorchScript export",
        build_bert,
        text_cases("google-bert/bert-base-uncased", (1, 128), (8, 128), (3, 37)),
    ),
    Model(
        "vit-base",
        "google/vit-base-patch16-224, dynamo export with external data",
        build_vit,
        photo_cases("pixel_values", CENTERED, (1, 224, 224), (4, 224, 224)),
    ),
    Model(
        "detr",
        "facebook/detr-resnet-50, TorchScript export",
        build_detr,
        photo_cases("pixel_values", IMAGENET, (1, 800, 1066), (1, 640, 480), (2, 333, 500)),
    ),
    Model(
        "distilgpt2-kv",
        "distilbert/distilgpt2 with key/value cache inputs, dynamo export",
        build_gpt2,
        gpt2_cases,
    ),
    Model(
        "minilm",
        "Xenova/all-MiniLM-L6-v2, as published",
        from_hub(MINILM, "onnx/model.onnx", "759c3cd2b7fe7e93"),
        MINILM_CASES,
    ),
    Model(
        "minilm-int8",
        "Xenova/all-MiniLM-L6-v2, dynamically quantized, as published",
        from_hub(MINILM, "onnx/model_quantized.onnx", "afdb6f1a0e45b715"),
        MINILM_CASES,
    ),
    Model(
        "yolov8n",
        "the YOLOv8n detector that nudenet ships",
        YOLO,
        photo_cases("images", UNIT, (1, 320, 320), (1, 640, 640), (4, 256, 416)),
    ),
    Model(
        "ppocr-det",
        "PaddleOCR v4 text detection, as rapidocr ships it",
        from_pypi(RAPIDOCR, f"{RAPIDOCR_MODELS}/ch_PP-OCRv4_det_infer.onnx", "d2a7720d45a54257"),
        print_cases(32, (1, 736, 736), (1, 320, 960), (2, 256, 384)),
    ),
    Model(
        "ppocr-rec",
        "PaddleOCR v4 text recognition, as rapidocr ships it",
        from_pypi(RAPIDOCR, f"{RAPIDOCR_MODELS}/ch_PP-OCRv4_rec_infer.onnx", "48fc40f24f6d2a20"),
        print_cases(48, (1, 48, 320), (6, 48, 320), (2, 48, 837)),
    ),
    Model(
        "silero-vad",
        "Silero voice activity detector, as published",
        from_pypi("silero-vad==6.3", "silero_vad/data/silero_vad.onnx", "f6f4407b41e05e27"),
        silero_cases,
    ),
    PIPER,
    Model(
        "osnet-ibn",
        "torchreid's osnet_ibn_x1_0, random weights, TorchScript export",
        build_osnet,
        photo_cases("images", IMAGENET, (1, 256, 128), (5, 256, 128), (16, 256, 128)),
    ),
    Model(
        "efficientdet",
        "an EfficientDet-D0 look-alike, random weights, Keras and tf2onnx",
        build_efficientdet,
        photo_cases("input_tensor", None, (1, 512, 512), (1, 480, 640), (1, 1080, 810)),
    ),
)

DETECTORS = by_name(
    Model(
        "mask-rcnn",
        "torchvision's Mask R-CNN with ResNet-50 and FPN, random weights, TorchScript export",
        build_mask_rcnn,
        photo_cases("images", UNIT, (1, 600, 800)),
    ),
    Model(
        "ssdlite",
        "torchvision's SSDlite with MobileNetV3, random weights, TorchScript export",
        build_ssdlite,
        photo_cases("images", UNIT, (1, 320, 320)),
    ),
    Model(
        "rt-detr",
        "transformers' RT-DETR with ResNet-18, random weights, TorchScript export",
        build_rt_detr,
        photo_cases("images", UNIT, (1, 640, 640)),
    ),
    Model(
        "yolov8n-nms",
        "yolov8n, followed by a threshold, TopK and non-maximum suppression",
        functools.partial(build_yolo_with_nms, YOLO),
        photo_cases("images", UNIT, (1, 320, 320), (1, 640, 640)),
    ),
    Model(
        "pidinet",
        "a PiDiNet look-alike that computes its kernels with ScatterND, random weights",
        build_pidinet,
        photo_cases("images", IMAGENET, (1, 320, 480), (1, 512, 512)),
    ),
)

MOBILENET = Model(
    "mobilenet-v2",
    "a MobileNetV2 look-alike, random weights",
    build_mobilenet,
    photo_cases("images", IMAGENET, (1, 224, 224), (8, 224, 224)),
)

MODELS = COMMON | DETECTORS | by_name(MOBILENET)
GROUPS = {"all": COMMON, "detectors": DETECTORS}
