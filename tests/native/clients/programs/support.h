// What the C++ programs share. Each is given the folder of its models.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            std::fprintf(stderr, "%s:%d: %s is false\n", __FILE__, __LINE__, #condition);          \
            std::_Exit(1);                                                                         \
        }                                                                                          \
    } while (0)

using Shape = std::vector<int64_t>;
using Names = std::vector<const char *>;
using Values = std::vector<Ort::Value>;

inline std::string folder;

inline std::string path_of(const std::string &model) { return folder + "/" + model + ".onnx"; }

inline Ort::Session load(const Ort::Env &env, const std::string &model,
                         const Ort::SessionOptions &options = Ort::SessionOptions()) {
    return Ort::Session(env, path_of(model).c_str(), options);
}

inline Ort::MemoryInfo host() {
    return Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
}

template <typename T> Ort::Value tensor(const Shape &shape, std::initializer_list<T> elements) {
    auto value =
        Ort::Value::CreateTensor<T>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
    std::copy(elements.begin(), elements.end(), value.template GetTensorMutableData<T>());
    return value;
}

inline Ort::Value view(std::vector<float> &elements, const Shape &shape) {
    return Ort::Value::CreateTensor(host(), elements.data(), elements.size(), shape.data(),
                                    shape.size());
}

// Rows of eight whole numbers, so that products and sums are exact.
inline Ort::Value rows(int64_t count, int seed) {
    auto value = tensor<float>({count, 8}, {});
    for (int i = 0; i < count * 8; i++)
        value.GetTensorMutableData<float>()[i] = (i * 7 + seed) % 11 - 5;
    return value;
}

inline std::vector<float> floats(const Ort::Value &value) {
    const float *first = value.GetTensorData<float>();
    return {first, first + value.GetTensorTypeAndShapeInfo().GetElementCount()};
}

template <typename... T> Values values(T &&...each) {
    Values all;
    (all.push_back(std::move(each)), ...);
    return all;
}

inline Values run(Ort::Session &session, const Names &inputs, const Values &feed,
                  const Names &outputs, const Ort::RunOptions &options = Ort::RunOptions()) {
    return session.Run(options, inputs.data(), feed.data(), feed.size(), outputs.data(),
                       outputs.size());
}

// The message of the error that `work` must end in.
template <typename Work> std::string failure_of(Work work) {
    try {
        work();
    } catch (const Ort::Exception &error) {
        return error.what();
    }
    CHECK(!"an error");
}

inline bool contains(const std::string &text, const char *part) {
    if (text.find(part) == std::string::npos) std::fprintf(stderr, "got: %s\n", text.c_str());
    return text.find(part) != std::string::npos;
}
