// Runs with each way to ask for a GPU, and with memory on it. The CPU gives the expected results.
#include <dlfcn.h>

#include <functional>

#include "support.h"

static Ort::Value copy_to(const Ort::Env &env, OrtAllocator *allocator, const Ort::Value &source) {
    auto shape = source.GetTensorTypeAndShapeInfo().GetShape();
    auto target = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
    const OrtValue *from = source;
    OrtValue *to = target;
    Ort::ThrowOnError(Ort::GetApi().CopyTensors(env, &from, &to, nullptr, 1));
    return target;
}

static void check(const Ort::Env &env, Ort::Session &on_cpu, Ort::Session &session) {
    auto expected = [&](int count, int seed, const char *name = "y") {
        return floats(run(on_cpu, {"x"}, values(rows(count, seed)), {name})[0]);
    };
    auto download = [&](const Ort::Value &value) {
        CHECK(value.GetTensorMemoryInfo().GetDeviceType() == OrtMemoryInfoDeviceType_GPU);
        return floats(copy_to(env, Ort::AllocatorWithDefaultOptions(), value));
    };
    for (int seed = 0; seed < 5; seed++)
        CHECK(floats(run(session, {"x"}, values(rows(64, seed)), {"y"})[0]) == expected(64, seed));

    Ort::MemoryInfo card("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault);
    Ort::Allocator allocator(session, card);
    auto input = copy_to(env, allocator, rows(64, 0)),
         output = copy_to(env, allocator, rows(64, 0));
    Ort::IoBinding binding(session);
    binding.BindInput("x", input);
    binding.BindOutput("y", output);
    binding.BindOutput("total", card);
    for (int seed = 0; seed < 5; seed++) {
        auto fresh = rows(64, seed);
        const OrtValue *from = fresh;
        OrtValue *to = input;
        Ort::ThrowOnError(Ort::GetApi().CopyTensors(env, &from, &to, nullptr, 1));
        binding.SynchronizeInputs();
        session.Run(Ort::RunOptions(), binding);
        CHECK(download(output) == expected(64, seed));
        CHECK(download(binding.GetOutputValues()[1]) == expected(64, seed, "total"));
    }

    for (int seed = 0; seed < 4; seed++) {
        binding.BindInput("x", copy_to(env, allocator, rows(64, seed)));
        session.Run(Ort::RunOptions(), binding);
        CHECK(download(output) == expected(64, seed));
    }

    binding.ClearBoundOutputs();
    binding.BindInput("x", rows(3, 1));
    binding.BindOutput("y", card);
    binding.BindOutput("total", host());
    session.Run(Ort::RunOptions(), binding);
    CHECK(download(binding.GetOutputValues()[0]) == expected(3, 1));
    CHECK(floats(binding.GetOutputValues()[1]) == expected(3, 1, "total"));
    CHECK(floats(run(session, {"x"}, values(std::move(input)), {"y"})[0]) == expected(64, 4));

    std::vector<float> on_host(8);
    Shape shape = {1, 8};
    auto stray = values(Ort::Value::CreateTensor(card, on_host.data(), 8, shape.data(), 2));
    CHECK(contains(failure_of([&] { run(session, {"x"}, stray, {"y"}); }), "not memory of GPU 0"));
}

int main(int, char **arguments) {
    folder = arguments[1];
    Ort::Env env(ORT_LOGGING_LEVEL_ERROR, "on_gpu");
    std::function<void(Ort::SessionOptions &)> ways[] = {
        [](auto &options) { options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions()); },
        [](auto &options) {
            Ort::CUDAProviderOptions cuda;
            cuda.Update({{"device_id", "0"}, {"cudnn_conv_algo_search", "DEFAULT"}});
            options.AppendExecutionProvider_CUDA_V2(*cuda);
        },
        [](auto &options) {
            // The library that this is linked with may be one for the CPU, which lacks it.
            void *append = dlsym(RTLD_DEFAULT, "OrtSessionOptionsAppendExecutionProvider_CUDA");
            using Append = OrtStatus *(*)(OrtSessionOptions *, int);
            Ort::ThrowOnError(reinterpret_cast<Append>(append)(options, 0));
        },
        [](auto &options) {
            options.AppendExecutionProvider_TensorRT(OrtTensorRTProviderOptions());
        },
        [](auto &options) {
            Ort::TensorRTProviderOptions trt;
            trt.Update({{"trt_fp16_enable", "1"},
                        {"trt_engine_cache_enable", "1"},
                        {"trt_engine_cache_path", folder}});
            options.AppendExecutionProvider_TensorRT_V2(*trt);
        },
    };
    bool has_gpu = Ort::GetAvailableProviders().size() > 1;
    auto on_cpu = load(env, "dense");
    for (auto &append : ways) {
        Ort::SessionOptions options;
        if (!has_gpu) {
            CHECK(contains(failure_of([&] { append(options); }), "needs a GPU"));
            continue;
        }
        append(options);
        auto session = load(env, "dense", options);
        check(env, on_cpu, session);
    }
    std::puts(has_gpu ? "ran on the GPU" : "refused without a GPU");
}
