"""Real clients of the C API, each run on its own onnxruntime and through `lockstep exec`."""

import io
import json
import shutil
import sys
import wave
from pathlib import Path

import cpp_models
import numpy as np
import onnx
import pytest
from PIL import Image
from support.engines import relative_error
from support.models import parse

from benchmarks.native.language_model import CHAT, exact_copy, smollm2
from benchmarks.native.toolchain import CLIENTS, compile_cpp, link
from benchmarks.zoo import audio, material
from benchmarks.zoo.cache import DEFAULT_CACHE, Cache, seeded
from benchmarks.zoo.downloads import hub_file
from benchmarks.zoo.models import MINILM, MODELS

PROGRAMS = Path(__file__).with_name("programs")
EXAMPLES = Path(__file__).parents[3] / "examples"
NODE_MODULES = CLIENTS / "node/node_modules"
SHERPA = Path(sys.executable).parent
ZOO = Cache(DEFAULT_CACHE)
TOLERANCE = 1e-4


def assert_close(actual, expected):
    error = relative_error(np.float64(actual), np.float64(expected))
    print(f"relative error {error:.1e}")
    assert np.size(expected) and error < TOLERANCE


@pytest.fixture
def both(on_onnxruntime, on_lockstep):
    """What a command prints on lockstep and on onnxruntime."""
    return lambda *command, **x: (on_lockstep(*command, **x), on_onnxruntime(*command, **x))


@pytest.fixture
def portrait():
    return Image.open(io.BytesIO(ZOO.read(material.PHOTOS[1]))).crop((700, 0, 1250, 720))


def test_the_example_detector(both, portrait, tmp_path):
    portrait.save(picture := tmp_path / "portrait.ppm")
    detect = link(compile_cpp(EXAMPLES / "detect.cpp", tmp_path), tmp_path / "detect")
    printed = both(detect, ZOO.build(MODELS["yolov8n"]), picture)
    ours, theirs = (np.loadtxt(io.StringIO(x), skiprows=1, ndmin=2) for x in printed)
    assert ours[:, 0].tolist() == theirs[:, 0].tolist()
    assert_close(ours, theirs)


def test_onnxruntime_node(both, tmp_path):
    cpp_models.save_all(tmp_path)
    joiner = parse("(string[N] words) => (string doubled) { doubled = StringConcat(words, words) }")
    onnx.save(joiner, tmp_path / "strings.onnx")
    command = "node", PROGRAMS / "repeat.js", "dense.onnx", "strings.onnx"
    ours, theirs = map(json.loads, both(*command, NODE_PATH=str(NODE_MODULES)))
    assert ours == theirs and ours["namesTheType"]


def test_transformers_js(both, tmp_path):
    (folder := tmp_path / "minilm/onnx").mkdir(parents=True)
    for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub_file(MINILM, name), folder.parent / name)
    command = "node", PROGRAMS / "embed.js", folder.parent, *material.SENTENCES[:4]
    assert_close(*map(json.loads, both(*command, NODE_PATH=str(NODE_MODULES))))


@pytest.fixture
def dotnet_app(on_onnxruntime, tmp_path):
    """The command that starts it. The real library lies beside it, as NuGet would put it."""
    root = CLIENTS / "dotnet/lib/dotnet"
    (compiler,) = root.glob("sdk/*/Roslyn/bincore/csc.dll")
    (framework,) = root.glob("packs/Microsoft.NETCore.App.Ref/*")
    binding = [x for x in CLIENTS.glob("csharp/Runtime/**/*.cs") if "AssemblyInfo" not in x.name]
    on_onnxruntime(
        *(root / "dotnet", compiler, "-nologo", "-unsafe", "-define:NETSTANDARD2_0", "-warn:0"),
        *(f"-reference:{x}" for x in framework.glob("ref/*/*.dll")),
        *("-out:app.dll", PROGRAMS / "Detect.cs", *binding),
    )
    options = {"framework": {"name": "Microsoft.NETCore.App", "version": framework.name}}
    (tmp_path / "app.runtimeconfig.json").write_text(json.dumps({"runtimeOptions": options}))
    (real,) = NODE_MODULES.glob("onnxruntime-node/bin/*/linux/x64/libonnxruntime.so.1")
    shutil.copy(real, tmp_path / "libonnxruntime.so")
    return root / "dotnet", "app.dll"


def test_csharp(dotnet_app, on_onnxruntime, on_lockstep, portrait, tmp_path):
    pixels = np.float32(portrait.resize((320, 320))).transpose(2, 0, 1) / 255
    pixels.tofile(tmp_path / "pixels")
    command = *dotnet_app, ZOO.build(MODELS["yolov8n"]), "pixels"
    printed = on_lockstep(*command, "ours")
    assert printed == on_onnxruntime(*command, "theirs") and "InvalidArgument" in printed
    ours, theirs = (np.fromfile(tmp_path / x, "f4").reshape(9, 22, -1) for x in ("ours", "theirs"))
    assert theirs[:, 4:].max() > 0.25 and (ours == ours[0]).all()
    for boxes_or_scores in (slice(4), slice(4, None)):
        assert_close(ours[:, boxes_or_scores], theirs[:, boxes_or_scores])


def samples_in(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16)


def test_sherpa_onnx_finds_speech(on_onnxruntime, on_lockstep, tmp_path):
    rng = seeded("recording")
    speech = np.concatenate(
        [np.pad(audio.speech(ZOO, rng, x, 16000), 16000) for x in audio.PHONEMES]
    )
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.int16(speech.clip(-1, 1) * 32767).tobytes())
    model = ZOO.build(MODELS["silero-vad"])
    command = SHERPA / "sherpa-onnx-vad", f"--silero-vad-model={model}", "speech.wav"
    on_lockstep(*command, "ours.wav"), on_onnxruntime(*command, "theirs.wav")
    ours, theirs = samples_in(tmp_path / "ours.wav"), samples_in(tmp_path / "theirs.wav")
    assert speech.size / 3 < theirs.size < speech.size and np.array_equal(ours, theirs)


@pytest.fixture
def voice(tmp_path):
    """The arguments for a Piper voice, with what sherpa-onnx needs beside the model."""
    config = json.loads(hub_file(audio.PIPER_REPO, audio.PIPER_VOICE + ".json").read_text("utf-8"))
    model = onnx.load(ZOO.build(audio.PIPER))
    about = {"model_type": "vits", "comment": "piper", "language": "English", "voice": "en-us"}
    numbers = {"has_espeak": "1", "n_speakers": "1", "sample_rate": "22050"}
    onnx.helper.set_model_props(model, about | numbers)
    onnx.save(model, tmp_path / "voice.onnx")
    tokens = [f"{phoneme} {ids[0]}\n" for phoneme, ids in config["phoneme_id_map"].items()]
    (tmp_path / "tokens.txt").write_text("".join(tokens), "utf-8")
    words = zip(("hello", "world"), audio.PHONEMES[0].rstrip(".").split(), strict=True)
    lexicon = [f"{word} {' '.join(phonemes)}\n" for word, phonemes in words]
    (tmp_path / "lexicon.txt").write_text("".join(lexicon), "utf-8")
    files = "--vits-model=voice.onnx", "--vits-tokens=tokens.txt", "--vits-lexicon=lexicon.txt"
    return *files, "--vits-noise-scale=0", "--vits-noise-scale-w=0"


def test_sherpa_onnx_speaks(voice, on_onnxruntime, on_lockstep, tmp_path):
    for run, name in ((on_lockstep, "ours"), (on_onnxruntime, "theirs")):
        run(SHERPA / "sherpa-onnx-offline-tts", *voice, f"--output-filename={name}", "hello world")
    ours, theirs = samples_in(tmp_path / "ours"), samples_in(tmp_path / "theirs")
    # Each sample is cut to 16 bits, which may turn the least difference into a whole step.
    beyond_a_step = (np.abs(np.float64(ours) - theirs) - 1).clip(0)
    assert np.abs(theirs).max() > 1000
    assert_close(theirs + beyond_a_step, theirs)


def test_genai_chats(both, tmp_path):
    def chats(model):
        return list(map(json.loads, both(sys.executable, CHAT, model, 24, 2)))

    ours, exact = chats(exact_copy(smollm2(), tmp_path / "exact"))
    assert len(ours["tokens"]) == 24 and ours["tokens"] == exact["tokens"]
    assert_close(ours["logits"], exact["logits"])

    rounded = chats(smollm2())
    errors = [relative_error(np.array(x["logits"]), np.array(exact["logits"])) for x in rounded]
    print(*(x["text"] for x in (exact, *rounded)), errors, sep="\n")
    assert "river" in rounded[0]["text"] and errors[0] < 2 * errors[1]
