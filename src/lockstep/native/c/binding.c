// I/O binding: inputs and outputs that stay the same from run to run.
#include <stdlib.h>
#include <string.h>

#include "allocators.h"
#include "request.h"
#include "status.h"
#include "values.h"

typedef struct {
    size_t position;
    Place place;
    // The caller's buffer if it `is_given`, and otherwise the result of the last run.
    OrtValue *value;
    bool is_given;
} BoundOutput;

typedef struct {
    OrtSession *session;
    // In the model's order.
    OrtValue **inputs;
    // In the order in which they were bound.
    BoundOutput *outputs;
    size_t output_count;
    int64_t serial;
} OrtIoBinding;

OrtStatus *CreateIoBinding(OrtSession *session, OrtIoBinding **out) {
    REQUIRE(session, out);
    *out = NEW(OrtIoBinding, 1);
    **out = (OrtIoBinding){
        .session = retain_session(session),
        .inputs = NEW(OrtValue *, session->inputs.count),
        .outputs = NEW(BoundOutput, session->outputs.count),
    };
    return NULL;
}

static void replace(OrtValue **held, const OrtValue *value) {
    OrtValue *earlier = *held;
    *held = retain_value(value);
    ReleaseValue(earlier);
}

void ClearBoundInputs(OrtIoBinding *binding) {
    for (size_t i = 0; binding && i < binding->session->inputs.count; i++)
        replace(&binding->inputs[i], NULL);
}

void ClearBoundOutputs(OrtIoBinding *binding) {
    while (binding && binding->output_count)
        replace(&binding->outputs[--binding->output_count].value, NULL);
}

void ReleaseIoBinding(OrtIoBinding *binding) {
    if (!binding) return;
    ClearBoundInputs(binding);
    ClearBoundOutputs(binding);
    ReleaseSession(binding->session);
    free(binding->inputs);
    free(binding->outputs);
    free(binding);
}

OrtStatus *BindInput(OrtIoBinding *binding, const char *name, const OrtValue *value) {
    REQUIRE(binding, name, value);
    size_t position;
    TRY(find_port(&binding->session->inputs, name, 0, &position));
    TRY(check_input(binding->session, position, value));
    replace(&binding->inputs[position], value);
    return NULL;
}

static OrtStatus *bind_output(OrtIoBinding *binding, const char *name, Place place,
                              const OrtValue *buffer) {
    size_t position, index = 0;
    TRY(find_port(&binding->session->outputs, name, 0, &position));
    if (buffer) TRY(check_buffer(binding->session, position, buffer));
    while (index < binding->output_count && binding->outputs[index].position != position) index++;
    binding->output_count += index == binding->output_count;

    BoundOutput *output = &binding->outputs[index];
    output->position = position;
    output->place = place;
    output->is_given = buffer != NULL;
    replace(&output->value, buffer);
    binding->serial = new_serial();
    return NULL;
}

OrtStatus *BindOutput(OrtIoBinding *binding, const char *name, const OrtValue *value) {
    REQUIRE(binding, name, value);
    return bind_output(binding, name, value->place, value);
}

OrtStatus *BindOutputToDevice(OrtIoBinding *binding, const char *name,
                              const OrtMemoryInfo *memory) {
    REQUIRE(binding, name, memory);
    TRY(require_usable(memory));
    return bind_output(binding, name, memory->place, NULL);
}

OrtStatus *RunWithBinding(OrtSession *session, const OrtRunOptions *options,
                          OrtIoBinding *binding) {
    REQUIRE(session, binding);
    if (binding->session != session) return invalid("The binding was made for another session.");
    if (!binding->output_count) return invalid("No output is bound. Bind at least one.");

    Request *request = new_request(session, options);
    request->binding = binding->serial;
    for (size_t i = 0; i < session->inputs.count; i++)
        request->inputs[i] = retain_value(binding->inputs[i]);
    for (size_t i = 0; i < binding->output_count; i++) {
        BoundOutput *output = &binding->outputs[i];
        if (!output->is_given) replace(&output->value, NULL);
        request->outputs[output->position] = retain_value(output->value);
        request->places[output->position] = output->place;
    }
    OrtStatus *status = execute(request);
    for (size_t i = 0; !status && i < binding->output_count; i++)
        replace(&binding->outputs[i].value, request->outputs[binding->outputs[i].position]);
    release_request(request);
    return status;
}

// Waits for all streams of the GPUs that hold bound memory.
OrtStatus *SynchronizeBoundInputs(OrtIoBinding *binding) {
    REQUIRE(binding);
    Place done = HOST;
    for (size_t i = 0; i < binding->session->inputs.count; i++) {
        const OrtValue *input = binding->inputs[i];
        if (input && input->place != HOST && input->place != done)
            TRY(IN_PYTHON(synchronize, done = input->place));
    }
    return NULL;
}

static const char *bound_name(const OrtIoBinding *binding, size_t index) {
    return binding->session->outputs.items[binding->outputs[index].position].name;
}

// The names follow each other with nothing between them.
OrtStatus *GetBoundOutputNames(const OrtIoBinding *binding, OrtAllocator *allocator, char **names,
                               size_t **lengths, size_t *count) {
    REQUIRE(binding, allocator, names, lengths, count);
    *names = NULL;
    *lengths = NULL;
    if (!(*count = binding->output_count)) return NULL;
    size_t total = 0;
    TRY(allocate_with(allocator, *count * sizeof **lengths, (void **)lengths));
    for (size_t i = 0; i < *count; i++) total += (*lengths)[i] = strlen(bound_name(binding, i));
    OrtStatus *status = allocate_with(allocator, total, (void **)names);
    if (status) {
        allocator->Free(allocator, *lengths);
        return status;
    }
    char *end = *names;
    for (size_t i = 0; i < *count; i++) end = mempcpy(end, bound_name(binding, i), (*lengths)[i]);
    return NULL;
}

OrtStatus *GetBoundOutputValues(const OrtIoBinding *binding, OrtAllocator *allocator,
                                OrtValue ***values, size_t *count) {
    REQUIRE(binding, allocator, values, count);
    for (size_t i = 0; i < binding->output_count; i++)
        if (!binding->outputs[i].value)
            return invalid("The output \"%s\" has no value. Run first.", bound_name(binding, i));
    *values = NULL;
    if (!(*count = binding->output_count)) return NULL;
    TRY(allocate_with(allocator, *count * sizeof **values, (void **)values));
    for (size_t i = 0; i < *count; i++) (*values)[i] = retain_value(binding->outputs[i].value);
    return NULL;
}
