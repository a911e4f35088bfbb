// Runs whose inputs and outputs are given by name.
#include <stdlib.h>

#include "background.h"
#include "request.h"
#include "status.h"
#include "values.h"

typedef struct {
    Request *request;
    // The caller's array, and the position in the model of each of its entries.
    OrtValue **outputs;
    size_t *positions;
    size_t count;
} Call;

static OrtStatus *name_inputs(Request *request, const char *const *names,
                              const OrtValue *const *values, size_t count) {
    if (count) REQUIRE(names, values);
    for (size_t i = 0, position = 0; i < count; i++) {
        TRY(find_port(&request->session->inputs, names[i], i, &position));
        TRY(check_input(request->session, position, values[i]));
        if (request->inputs[position]) return invalid("The input \"%s\" is fed twice.", names[i]);
        request->inputs[position] = retain_value(values[i]);
    }
    return NULL;
}

static OrtStatus *name_outputs(Call *call, const char *const *output_names) {
    Request *request = call->request;
    OrtValue **outputs = call->outputs;
    if (!call->count) return invalid("The run asks for no output. Name at least one.");
    REQUIRE(output_names, outputs);
    for (size_t i = 0, position = 0; i < call->count; i++) {
        TRY(find_port(&request->session->outputs, output_names[i], i, &position));
        if (outputs[i]) TRY(check_buffer(request->session, position, outputs[i]));
        if (request->places[position] != NOWHERE && (outputs[i] || request->outputs[position]))
            return invalid("The output \"%s\" has a buffer, and is named twice.", output_names[i]);
        request->places[position] = outputs[i] ? outputs[i]->place : HOST;
        request->outputs[position] = retain_value(outputs[i]);
        call->positions = grown(call->positions, i, sizeof position);
        call->positions[i] = position;
    }
    return NULL;
}

// Runs unless there is a `status` already, and ends the call either way.
static OrtStatus *complete(Call *call, OrtStatus *status) {
    if (!status) status = execute(call->request);
    for (size_t i = 0; !status && i < call->count; i++)
        if (!call->outputs[i])
            call->outputs[i] = retain_value(call->request->outputs[call->positions[i]]);
    release_request(call->request);
    free(call->positions);
    return status;
}

OrtStatus *Run(OrtSession *session, const OrtRunOptions *options, const char *const *input_names,
               const OrtValue *const *inputs, size_t input_count, const char *const *output_names,
               size_t output_count, OrtValue **outputs) {
    REQUIRE(session);
    Request *request = new_request(session, options);
    Call call = {.request = request, .outputs = outputs, .count = output_count};
    OrtStatus *status = name_inputs(request, input_names, inputs, input_count);
    return complete(&call, status ? status : name_outputs(&call, output_names));
}

typedef struct {
    Call call;
    OrtStatus *status;
    RunAsyncCallback callback;
    void *user_data;
} AsyncCall;

static void complete_and_call_back(void *argument) {
    AsyncCall async = *(AsyncCall *)argument;
    free(argument);
    OrtStatus *status = complete(&async.call, async.status);
    async.callback(async.user_data, async.call.outputs, status ? 0 : async.call.count, status);
}

// As in onnxruntime, what is wrong with the inputs reaches the callback.
OrtStatus *RunAsync(OrtSession *session, const OrtRunOptions *options,
                    const char *const *input_names, const OrtValue *const *inputs,
                    size_t input_count, const char *const *output_names, size_t output_count,
                    OrtValue **outputs, RunAsyncCallback callback, void *user_data) {
    REQUIRE(session, callback);
    Request *request = new_request(session, options);
    Call call = {.request = request, .outputs = outputs, .count = output_count};
    OrtStatus *status = name_inputs(request, input_names, inputs, input_count);
    if (!status) status = name_outputs(&call, output_names);

    AsyncCall *async = NEW(AsyncCall, 1);
    *async =
        (AsyncCall){.call = call, .status = status, .callback = callback, .user_data = user_data};
    OrtStatus *refusal = in_background(complete_and_call_back, async);
    if (!refusal) return NULL;
    ReleaseStatus(status);
    free(async);
    return complete(&call, refusal);
}
