// Goes through the C++ interface and prints what it sees, which is the same on both libraries.
#include <algorithm>
#include <fstream>
#include <future>
#include <iostream>
#include <iterator>
#include <thread>

#include "support.h"

using std::cout;

static Ort::AllocatorWithDefaultOptions allocator;

static void print_type(const Ort::TypeInfo &type) {
    cout << " kind " << type.GetONNXType();
    if (type.GetONNXType() == ONNX_TYPE_TENSOR) {
        auto info = type.GetTensorTypeAndShapeInfo();
        cout << " of " << info.GetElementType();
        for (auto size : info.GetShape()) cout << " " << size;
        for (auto name : info.GetSymbolicDimensions()) cout << " '" << name << "'";
    } else if (type.GetONNXType() == ONNX_TYPE_SEQUENCE) {
        print_type(type.GetSequenceTypeInfo().GetSequenceElementType());
    } else if (type.GetONNXType() == ONNX_TYPE_MAP) {
        cout << " from " << type.GetMapTypeInfo().GetMapKeyType();
        print_type(type.GetMapTypeInfo().GetMapValueType());
    } else {
        print_type(type.GetOptionalTypeInfo().GetOptionalElementType());
    }
}

static void print_value(const Ort::Value &value) {
    if (!value.HasValue()) {
        cout << "nothing";
    } else if (!value.IsTensor()) {
        cout << "(";
        for (size_t i = 0; i < value.GetCount(); i++) print_value(value.GetValue(i, allocator));
        cout << ")";
    } else {
        auto info = value.GetTensorTypeAndShapeInfo();
        cout << "[type " << info.GetElementType() << " shape";
        for (auto size : info.GetShape()) cout << " " << size;
        cout << ":";
        if (info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
            for (size_t i = 0; i < info.GetElementCount(); i++)
                cout << " '" << value.GetStringTensorElement(i) << "'";
        else if (info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
            for (float element : floats(value)) cout << " " << element + 0.0f;
        else
            for (size_t i = 0; i < value.GetTensorSizeInBytes(); i++)
                cout << " " << int(static_cast<const uint8_t *>(value.GetTensorRawData())[i]);
        cout << "]";
    }
}

static void print(const char *title, const Values &results) {
    cout << title << " ";
    for (auto &value : results) print_value(value);
    cout << "\n";
}

static void describe(Ort::Session &session) {
    for (size_t i = 0; i < session.GetInputCount(); i++) {
        cout << "input " << session.GetInputNameAllocated(i, allocator).get();
        print_type(session.GetInputTypeInfo(i));
        cout << "\n";
    }
    for (auto &name : session.GetOutputNames()) cout << "output " << name << "\n";
    for (size_t i = 0; i < session.GetOverridableInitializerCount(); i++)
        cout << "default " << session.GetOverridableInitializerNameAllocated(i, allocator).get()
             << "\n";
}

static void metadata(Ort::Session &dense) {
    auto about = dense.GetModelMetadata();
    cout << about.GetProducerNameAllocated(allocator).get() << "|"
         << about.GetGraphNameAllocated(allocator).get() << "|"
         << about.GetDescriptionAllocated(allocator).get() << "|" << about.GetVersion() << "\n";
    for (auto &key : about.GetCustomMetadataMapKeysAllocated(allocator))
        cout << key.get() << "="
             << about.LookupCustomMetadataMapAllocated(key.get(), allocator).get() << "\n";
    CHECK(!about.LookupCustomMetadataMapAllocated("absent", allocator));
}

// Later runs are replays. Each result must stay as it is while it is held.
static void repeated_runs(Ort::Session &dense) {
    std::vector<Values> held;
    for (int count : {2, 2, 2, 2, 2, 2, 0, 0, 0, 0, 3, 2, 2, 2, 90, 7, 1, 91})
        held.push_back(run(dense, {"x"}, values(rows(count, held.size())), {"total", "y"}));
    for (auto &results : held) print("repeated", results);
    for (int seed = 0; seed < 4; seed++)
        print("one output", run(dense, {"x"}, values(rows(2, seed)), {"total"}));
    for (float bias : {1, 2, 3, 4}) {
        auto feed = values(tensor<float>({8}, {bias, 0, 0, 0, 0, 0, 0, bias}), rows(2, 0));
        print("initializer", run(dense, {"bias", "x"}, feed, {"y"}));
    }
    print("default again", run(dense, {"x"}, values(rows(2, 0)), {"y"}));
}

static void buffers(Ort::Session &dense) {
    const char *x = "x", *y = "y";
    std::vector<float> memory(16);
    auto output = values(view(memory, {2, 8}));
    for (int seed = 0; seed < 6; seed++) {
        auto input = rows(2, seed);
        dense.Run(Ort::RunOptions(), &x, &input, 1, &y, output.data(), 1);
        print("buffer", output);
    }
    auto larger = rows(3, 0);
    failure_of([&] { dense.Run(Ort::RunOptions(), &x, &larger, 1, &y, output.data(), 1); });
}

static void binding(Ort::Session &dense) {
    std::vector<float> input(16), output(16);
    Ort::IoBinding bound(dense);
    bound.BindInput("x", view(input, {2, 8}));
    bound.BindOutput("total", host());
    bound.BindOutput("y", view(output, {2, 8}));
    for (int step = 0; step < 6; step++) {
        input[step * 3] = step + 1;
        bound.SynchronizeInputs();
        dense.Run(Ort::RunOptions(), bound);
        bound.SynchronizeOutputs();
        print("bound", bound.GetOutputValues());
    }
    for (auto &name : bound.GetOutputNames()) cout << "bound name " << name << "\n";
    bound.ClearBoundOutputs();
    CHECK(bound.GetOutputValues().empty());
}

static void threads(Ort::Session &dense) {
    auto once = [&](int seed) {
        return floats(run(dense, {"x"}, values(rows(1 + seed / 4, seed)), {"y"})[0]);
    };
    std::vector<std::vector<float>> expected;
    for (int seed = 0; seed < 8; seed++) expected.push_back(once(seed));
    std::vector<std::thread> all;
    for (int seed = 0; seed < 8; seed++)
        all.emplace_back([&, seed] {
            for (int i = 0; i < 300; i++) CHECK(once(seed) == expected[seed]);
        });
    for (auto &thread : all) thread.join();
}

static void asynchronous(Ort::Session &dense) {
    for (const char *name : {"x", "wrong"}) {
        const char *y = "y";
        auto input = rows(2, 1);
        auto output = values(Ort::Value(nullptr));
        Ort::RunOptions options;
        std::promise<size_t> done;
        auto callback = [](void *promise, OrtValue **, size_t count, OrtStatusPtr status) {
            CHECK(Ort::Status(status).IsOK() == (count > 0));
            static_cast<std::promise<size_t> *>(promise)->set_value(count);
        };
        dense.RunAsync(options, &name, &input, 1, &y, output.data(), 1, callback, &done);
        if (done.get_future().get()) print("asynchronous", output);
    }
}

static void branches_and_bad_indices(const Ort::Env &env) {
    auto session = load(env, "choice");
    auto choose = [&](bool flag, int64_t index) {
        auto feed = values(rows(3, index), tensor<bool>({}, {flag}), tensor<int64_t>({1}, {index}));
        return run(session, {"x", "flag", "index"}, feed, {"y"});
    };
    for (int i = 0; i < 12; i++) print("branch", choose(i / 4 != 1, i % 3));
    failure_of([&] { choose(true, 3); });
    print("after a fault", choose(true, 1));
}

static void element_types(const Ort::Env &env) {
    auto session = load(env, "types");
    describe(session);
    auto inputs = session.GetInputNames(), outputs = session.GetOutputNames();
    Names input_names, output_names;
    Values feed;
    for (size_t i = 0; i < inputs.size(); i++) {
        auto type = session.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetElementType();
        int64_t three = 3;
        feed.push_back(Ort::Value::CreateTensor(allocator, &three, 1, type));
        auto bytes = static_cast<uint8_t *>(feed[i].GetTensorMutableRawData());
        for (size_t j = 0; j < feed[i].GetTensorSizeInBytes(); j++)
            bytes[j] = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL ? j % 2 : 0x3B + j % 3;
        input_names.push_back(inputs[i].c_str());
    }
    for (auto &name : outputs) output_names.push_back(name.c_str());
    for (int i = 0; i < 3; i++) print("types", run(session, input_names, feed, output_names));
}

static Ort::Value strings(const Names &texts) {
    int64_t count = texts.size();
    auto value =
        Ort::Value::CreateTensor(allocator, &count, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
    value.FillStringTensor(texts.data(), texts.size());
    return value;
}

static void containers(const Ort::Env &env) {
    auto session = load(env, "containers");
    print_type(session.GetOutputTypeInfo(2));
    describe(session);
    auto feed = values(strings({"grüß ", "", "世界"}),
                       Ort::Value::CreateSequence(values(rows(1, 0), rows(2, 1))),
                       Ort::Value::CreateMap(strings({"b", "a"}), tensor<float>({2}, {2, 5})));
    Names inputs = {"words", "list", "counts"}, outputs = {"doubled", "longer", "scores", "same"};
    auto results = run(session, inputs, feed, outputs);
    print("containers", results);

    std::string content(results[0].GetStringTensorDataLength(), '?');
    size_t offsets[3];
    results[0].GetStringTensorContent(content.data(), content.size(), offsets, 3);
    cout << content << " " << offsets[1] << " " << offsets[2] << "\n";

    inputs.push_back("maybe");
    feed.push_back(rows(1, 2));
    print("optional", run(session, inputs, feed, {"same"}));
}

static void termination(const Ort::Env &env) {
    auto session = load(env, "endless");
    Ort::RunOptions options;
    auto count = [&](int64_t trips) {
        auto feed = values(tensor<int64_t>({}, {trips}), tensor<float>({}, {0}));
        return run(session, {"trips", "start"}, feed, {"end"}, options);
    };
    print("counted", count(5));
    std::thread stopper([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        options.SetTerminate();
    });
    CHECK(contains(failure_of([&] { count(INT64_MAX); }), "terminate"));
    stopper.join();
    options.UnsetTerminate();
    print("counted", count(7));

    const char *inputs[] = {"trips", "start"}, *output = "end";
    auto end = values(tensor<float>({}, {0}));
    for (int64_t trips : {3, 4, 4, 9}) {
        auto feed = values(tensor<int64_t>({}, {trips}), tensor<float>({}, {0.5f * trips}));
        session.Run(options, inputs, feed.data(), 2, &output, end.data(), 1);
        print("counted into a buffer", end);
    }
}

static void from_memory(const Ort::Env &env) {
    std::ifstream file(path_of("dense"), std::ios::binary);
    std::string bytes(std::istreambuf_iterator<char>(file), {});
    std::vector<float> weights(64, 1);
    auto replacement = view(weights, {8, 8});
    Ort::SessionOptions options;
    Ort::ThrowOnError(Ort::GetApi().AddFreeDimensionOverrideByName(options, "N", 3));
    options.AddInitializer("w", replacement).AddConfigEntry("own.entry", "text");
    cout << options.Clone().GetConfigEntry("own.entry") << options.HasConfigEntry("other") << "\n";
    Ort::Session session(env, bytes.data(), bytes.size(), options.Clone());
    std::fill(bytes.begin(), bytes.end(), 0);
    describe(session);
    print("from memory", run(session, {"x"}, values(rows(3, 0)), {"y"}));
}

// These are released while the process exits.
static Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "tour");
static Ort::Session dense(nullptr);
static Values last_results;

int main(int, char **arguments) {
    folder = arguments[1];
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(2).DisableMemPattern().SetExecutionMode(ORT_PARALLEL);
    dense = load(env, "dense", options);
    describe(dense);
    for (auto part : {metadata, repeated_runs, buffers, binding, threads, asynchronous})
        part(dense);
    for (auto part :
         {branches_and_bad_indices, element_types, containers, termination, from_memory})
        part(env);
    last_results = run(dense, {"x"}, values(rows(5, 0)), {"y"});
}
