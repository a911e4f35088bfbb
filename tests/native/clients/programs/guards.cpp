// What only lockstep promises: a status for each mistake, and a host that stays as it was.
#include <dlfcn.h>
#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <clocale>
#include <fstream>
#include <future>

#include "support.h"

static const OrtApi &api = Ort::GetApi();

static std::string message_of(OrtStatus *given, OrtErrorCode code = ORT_INVALID_ARGUMENT) {
    Ort::Status status(given);
    CHECK(!status.IsOK() && status.GetErrorCode() == code);
    return status.GetErrorMessage();
}

// Every function either returns a status for null, or ignores it.
static void nulls_in_every_slot() {
    using Slot = OrtStatus *(*)(size_t...);
    auto slots = reinterpret_cast<const Slot *>(&api);
    std::ifstream returns_status(folder + "/statuses.txt");
    size_t count = 0;
    for (bool is_status; returns_status >> is_status; count++) {
        OrtStatus *result = slots[count](0, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L);
        if (is_status) api.ReleaseStatus(result);
    }
    CHECK(count == sizeof api / sizeof(Slot));
    CHECK(contains(message_of(api.SessionGetInputCount(nullptr, &count)), "null for `session`"));
    auto absent = message_of(api.EnableOrtCustomOps(nullptr), ORT_NOT_IMPLEMENTED);
    CHECK(contains(absent, "EnableOrtCustomOps"));
}

static void bad_tensors() {
    std::vector<float> four(4);
    CHECK(
        contains(failure_of([&] { view(four, {2, 8}); }), "needs 64 bytes, but its buffer has 16"));
    CHECK(contains(failure_of([&] { view(four, {-1, 4}); }), "Dimension 0 of the tensor is -1"));
    CHECK(contains(failure_of([&] { view(four, {1L << 40, 1L << 40}); }), "more than"));
    CHECK(contains(failure_of([&] { view(four, Shape(65, 1)); }), "at most 64 dimensions"));
    CHECK(contains(failure_of([&] { rows(1, 0).GetStringTensorElement(0); }), "holds float"));
    CHECK(contains(failure_of([&] { rows(1, 0).At<float>({0, 8}); }), "index 8 is outside"));
    auto mixed = values(rows(1, 0), tensor<int64_t>({1}, {1}));
    CHECK(contains(failure_of([&] { Ort::Value::CreateSequence(mixed); }), "Check value 1"));
}

static void bad_models(const Ort::Env &env) {
    OrtSession *session;
    message_of(api.CreateSession(env, path_of("absent").c_str(), nullptr, &session),
               ORT_NO_SUCHFILE);
    message_of(api.CreateSessionFromArray(env, "no model", 8, nullptr, &session),
               ORT_INVALID_PROTOBUF);
    auto append = [] { Ort::SessionOptions().AppendExecutionProvider("CPU", {{"thread", "1"}}); };
    CHECK(contains(failure_of(append), "Did you mean 'threads'?"));
}

// Each mistake comes after runs that have been recorded.
static void bad_runs(Ort::Session &dense) {
    auto error = [&](const Names &inputs, const Values &feed, const Names &outputs) {
        for (int i = 0; i < 4; i++) run(dense, {"x"}, values(rows(1, 0)), {"y"});
        return failure_of([&] { run(dense, inputs, feed, outputs); });
    };
    CHECK(contains(error({"x"}, values(tensor<int32_t>({1, 8}, {})), {"y"}),
                   "\"x\" must be a tensor(float), but is a tensor(int32)"));
    CHECK(contains(error({"x"}, values(tensor<float>({1, 7}, {})), {"y"}), "but has [1, 7]"));
    CHECK(contains(error({"x"}, values(Ort::Value(nullptr)), {"y"}), "\"x\" is null"));
    CHECK(contains(error({"z"}, values(rows(1, 0)), {"y"}), "no input \"z\". It has \"x\""));
    CHECK(contains(error({"x"}, values(rows(1, 0)), {nullptr}), "name of an output is null"));
    CHECK(contains(error({"x", "x"}, values(rows(1, 0), rows(1, 0)), {"y"}), "fed twice"));
    CHECK(contains(error({}, {}, {"y"}), "lacks ['x']"));
    CHECK(contains(error({"x"}, values(rows(1, 0)), {}), "no output"));
}

static void output_over_its_input(Ort::Session &dense) {
    const char *x = "x", *y = "y";
    auto separate = rows(2, 0), shared = rows(2, 0);
    for (int i = 0; i < 5; i++) {
        separate = std::move(run(dense, {"x"}, values(std::move(separate)), {"y"})[0]);
        dense.Run(Ort::RunOptions(), &x, &shared, 1, &y, &shared, 1);
        CHECK(floats(shared) == floats(separate));
    }
}

// This thread holds the GIL while another one does the work.
template <typename Work> static auto without_python(Work work) {
    auto take = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Ensure"));
    auto give = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "PyGILState_Release"));
    int state = take();
    auto result = std::async(std::launch::async, work);
    CHECK(result.wait_for(std::chrono::seconds(20)) == std::future_status::ready);
    give(state);
    return result.get();
}

static void repeats_need_no_python(const Ort::Env &env) {
    auto session = load(env, "dense");
    auto once = [&](int count) {
        return floats(run(session, {"x"}, values(rows(count, 0)), {"y"})[0]);
    };
    auto expected = once(9);
    once(9);
    CHECK(without_python([&] { return once(9); }) == expected);
    // After sizes have varied, new ones need none either.
    once(8);
    for (int count : {3, 0, 7})
        CHECK(without_python([&] { return once(count); }) ==
              std::vector(expected.begin(), expected.begin() + 8 * count));
    CHECK(
        contains(failure_of([&] { run(session, {"x"}, values(tensor<float>({1, 7}, {})), {"y"}); }),
                 "but has [1, 7]"));
}

// As a key-value cache is: an input and an output in one buffer, beside inputs that change in size.
static void updates_in_place(const Ort::Env &env) {
    auto session = load(env, "tally");
    std::vector<float> sums(4 * 8), expected(4 * 8), ones(3 * 8, 1);
    auto add = [&](std::initializer_list<int64_t> indices) {
        int64_t count = indices.size();
        auto feed = values(view(sums, {4, 8}), tensor({count, 1}, indices), view(ones, {count, 8}));
        const char *inputs[] = {"sums", "index", "x"}, *output = "updated";
        session.Run(Ort::RunOptions(), inputs, feed.data(), 3, &output, feed.data(), 1);
        for (int64_t row : indices)
            for (int i = 0; i < 8; i++) expected[8 * row + i]++;
        return sums == expected;
    };
    CHECK(add({0, 1, 1}));
    CHECK(without_python([&] { return add({3}) && add({2, 3}) && add({2, 3}); }));
    CHECK(contains(failure_of([&] { add({4}); }), "from -4 to 3"));
    // A run that fails may have written anything to its outputs.
    expected = sums;
    CHECK(without_python([&] { return add({0}); }));
}

static void values_outlive_their_session(const Ort::Env &env) {
    auto session = load(env, "dense");
    std::vector<Values> results;
    for (int i = 0; i < 4; i++) results.push_back(run(session, {"x"}, values(rows(9, 0)), {"y"}));
    auto expected = floats(results[0][0]);
    Ort::IoBinding binding(session);
    session = Ort::Session(nullptr);
    binding = Ort::IoBinding(nullptr);
    for (auto &result : results) CHECK(floats(result[0]) == expected);
}

// Each round makes tensors of 1 MB.
static void memory_is_given_back(const Ort::Env &env) {
    auto in_use_after = [&](int rounds) {
        for (int round = 0; round < rounds; round++) {
            auto session = load(env, "dense");
            for (int i = 0; i < 4; i++) run(session, {"x"}, values(rows(1 << 15, 0)), {"y"});
        }
        return mallinfo2().uordblks + mallinfo2().hblkhd;
    };
    size_t before = in_use_after(3);
    CHECK(in_use_after(12) < before + (1 << 20));
}

static void logs_and_profile(const Ort::Env &env, const std::vector<std::string> &log) {
    Ort::SessionOptions options;
    options.AddConfigEntry("session.misspelled", "1").EnableProfiling((folder + "/run").c_str());
    auto session = load(env, "dense", options);
    CHECK(log.size() == 1 && contains(log[0], "2 guards: lockstep does not know the entry"));
    options.DisableProfiling().SetLogSeverityLevel(3);
    load(env, "dense", options);
    CHECK(log.size() == 1);
    run(session, {"x"}, values(rows(1, 0)), {"y"});
    std::ifstream profile(session.EndProfilingAllocated(Ort::AllocatorWithDefaultOptions()).get());
    CHECK(contains(std::string(std::istreambuf_iterator<char>(profile), {}), "model_run"));
}

static void forked_child_runs(Ort::Session &dense) {
    auto once = [&](int count) {
        return floats(run(dense, {"x"}, values(rows(count, 0)), {"y"})[0]);
    };
    auto expected = once(1 << 14);
    once(1);
    if (!fork()) {
        alarm(20);
        std::_Exit(once(1 << 14) != expected || once(1 << 14) != expected ||
                   once(1 << 14) != expected);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

int main(int, char **arguments) {
    folder = arguments[1];
    CHECK(contains(Ort::GetBuildInfoString(), "lockstep"));
    for (int number : {SIGINT, SIGPIPE}) signal(number, SIG_DFL);
    nulls_in_every_slot();
    bad_tensors();

    std::vector<std::string> log;
    auto note = [](void *log, OrtLoggingLevel severity, const char *, const char *id, const char *,
                   const char *message) {
        static_cast<std::vector<std::string> *>(log)->push_back(std::to_string(severity) + " " +
                                                                id + ": " + message);
    };
    Ort::Env env(ORT_LOGGING_LEVEL_WARNING, "guards", note, &log);
    // Python starts on a thread that then ends.
    auto dense = std::async(std::launch::async, [&] { return load(env, "dense"); }).get();
    bad_models(env);
    for (auto part : {bad_runs, output_over_its_input, forked_child_runs}) part(dense);
    repeats_need_no_python(env);
    updates_in_place(env);
    values_outlive_their_session(env);
    memory_is_given_back(env);
    logs_and_profile(env, log);

    for (int number : {SIGINT, SIGPIPE}) CHECK(signal(number, SIG_DFL) == SIG_DFL);
    CHECK(std::string(std::setlocale(LC_ALL, nullptr)) == "C");
    std::puts("all guards hold");
}
