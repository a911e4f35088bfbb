// Times runs on the library that it is given: timer LIBRARY MODEL THREADS SECONDS INPUT...
//
// Each input is NAME FILE TYPE RANK SIZE..., and the file has its raw elements. It prints a line at
// the first result, and then the median microseconds of a run, with wrapping the inputs and
// reaching the outputs. The last results go to the files output0, output1 and so on.
#define ORT_API_MANUAL_INIT
#include <dlfcn.h>
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>

struct Input {
    std::vector<char> bytes;
    ONNXTensorElementDataType type;
    std::vector<int64_t> shape;
};

static double now() {
    using namespace std::chrono;
    return duration<double>(steady_clock::now().time_since_epoch()).count();
}

// Takes its words from the command line.
static Input read_input(char **&word) {
    Input input;
    std::ifstream file(*word++, std::ios::binary);
    input.bytes.assign(std::istreambuf_iterator<char>(file), {});
    input.type = ONNXTensorElementDataType(std::stoi(*word++));
    input.shape.resize(std::stoi(*word++));
    for (auto &size : input.shape) size = std::stol(*word++);
    return input;
}

// Short runs are timed in batches, so that the clock does not count.
template <typename Run> static double median_seconds(Run run, double seconds) {
    constexpr double LEAST_BATCH_SECONDS = 1e-4;
    std::vector<double> times;
    int batch = 1;
    for (double end = now() + seconds; now() < end || times.size() < 5;) {
        double began = now();
        for (int i = 0; i < batch; i++) run();
        double taken = now() - began;
        times.push_back(taken / batch);
        if (taken < LEAST_BATCH_SECONDS) batch *= 2;
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

int main(int, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    auto get_base = reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(library, "OrtGetApiBase"));
    Ort::InitApi(get_base()->GetApi(ORT_API_VERSION));

    Ort::Env env;
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(std::stoi(words[3]));
    Ort::Session session(env, words[2], options);
    std::vector<const char *> input_names, output_names;
    std::vector<Input> inputs;
    for (char **word = words + 5; *word; inputs.push_back(read_input(word)))
        input_names.push_back(*word++);
    auto names = session.GetOutputNames();
    for (auto &name : names) output_names.push_back(name.c_str());

    Ort::RunOptions run_options;
    std::vector<Ort::Value> feed, outputs;
    auto run = [&] {
        auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
        feed.clear();
        for (auto &x : inputs)
            feed.push_back(Ort::Value::CreateTensor(memory, x.bytes.data(), x.bytes.size(),
                                                    x.shape.data(), x.shape.size(), x.type));
        outputs = session.Run(run_options, input_names.data(), feed.data(), feed.size(),
                              output_names.data(), output_names.size());
        for (auto &output : outputs) output.GetTensorRawData();
    };
    run();
    std::cout << "first result" << std::endl;
    if (double seconds = std::stod(words[4])) std::cout << 1e6 * median_seconds(run, seconds);
    for (size_t i = 0; i < outputs.size(); i++)
        std::ofstream("output" + std::to_string(i), std::ios::binary)
            .write(static_cast<const char *>(outputs[i].GetTensorRawData()),
                   outputs[i].GetTensorSizeInBytes());
}
