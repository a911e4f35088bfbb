"""Networks from torchvision and transformers with seeded weights, which need no download."""

import warnings
from dataclasses import dataclass

import torch

from benchmarks.gpu.cases import GPT2_CACHE, decoding, images, spectrograms, tokens

IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
TEXT_AXES = {0: "batch", 1: "sequence"}


@dataclass(frozen=True)
class Network:
    """`module(*feed.values())` gives the outputs. The `example` is traced, and is no timed case."""

    module: torch.nn.Module
    example: dict
    axes: dict
    outputs: list

    def export(self, path):
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self.module,
                tuple(map(torch.from_numpy, self.example.values())),
                str(path),
                input_names=list(self.example),
                output_names=self.outputs,
                dynamic_axes=self.axes,
                opset_version=17,
                dynamo=False,
            )


class Call(torch.nn.Module):
    """Gives a model the positional arguments and the tuple of results that an export needs."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call
        self.eval()

    def forward(self, *arguments):
        return self.call(self.model, *arguments)


def _classifier(model, axes):
    return Network(Call(model, lambda model, x: (model(x),)), images(2), axes, ["logits"])


def resnet50():
    import torchvision

    return _classifier(torchvision.models.resnet50(), {"images": IMAGE_AXES})


def efficientnet_b0():
    import torchvision

    model = torchvision.models.efficientnet_b0()
    # Fresh weights shrink the signal to 1e-14, which is 0 in float16 and would check nothing.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    for layer in model.modules():
        if isinstance(layer, torchvision.ops.SqueezeExcitation):
            torch.nn.init.constant_(layer.fc2.bias, 1.0)
    return _classifier(model, {"images": IMAGE_AXES})


def vit_b16():
    import torchvision

    model = torchvision.models.vit_b_16()
    torch.nn.init.normal_(model.heads.head.weight, std=0.02)  # It starts as zeros.
    # This fast path is one opaque operator, which neither the export nor the peer can look into.
    torch.backends.mha.set_fastpath_enabled(False)
    return _classifier(model, {"images": {0: "batch"}})


def bert_base():
    from transformers import BertConfig, BertModel

    def call(model, ids, mask, types):
        # A mask of four axes is taken as it is, which leaves a trace no branch on the data.
        dtype = model.dtype
        penalty = (1 - mask[:, None, None].to(dtype)) * torch.finfo(dtype).min
        return model(ids, attention_mask=penalty, token_type_ids=types).to_tuple()

    module = Call(BertModel(BertConfig(attn_implementation="sdpa")), call)
    axes = dict.fromkeys(example := tokens(3, 37), TEXT_AXES)
    return Network(module, example, axes, ["last_hidden_state", "pooler_output"])


def detr():
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(out_features=["stage4"])
    model = DetrForObjectDetection(DetrConfig(backbone_config=backbone))
    module = Call(model, lambda model, x: model(x)[:2])
    return Network(module, images(2, 333, 500), {"images": IMAGE_AXES}, ["logits", "boxes"])


def whisper_encoder():
    """Of the size `base`."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_ffn_dim": 2048}
    config = WhisperConfig(**sizes, encoder_attention_heads=8, attn_implementation="sdpa")
    module = Call(WhisperEncoder(config), lambda model, x: model(x)[:1])
    return Network(module, spectrograms(2), {"features": {0: "batch"}}, ["last_hidden_state"])


def gpt2():
    """With a key-value cache, which goes in and comes out one token longer."""
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    def call(model, ids, mask, positions, *past):
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        places = torch.arange(mask.shape[1], device=mask.device)
        visible = (places <= places[past[0].shape[2] :, None]) & mask[:, None, None].bool()
        penalty = (1 - visible.to(model.dtype)) * torch.finfo(model.dtype).min
        result = model(ids, past_key_values=cache, attention_mask=penalty, position_ids=positions)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    module = Call(GPT2LMHeadModel(GPT2Config(attn_implementation="sdpa")), call)
    example = decoding(2, 5, length=3)
    axes = {name: {0: "batch", 2: "past"} if "past" in name else TEXT_AXES for name in example}
    return Network(module, example, axes, ["logits", *(f"present.{x}" for x in GPT2_CACHE)])


def network_named(name):
    torch.manual_seed(0)
    makers = resnet50, efficientnet_b0, vit_b16, bert_base, detr, whisper_encoder, gpt2
    return {maker.__name__: maker for maker in makers}[name.replace("-", "_")]()
