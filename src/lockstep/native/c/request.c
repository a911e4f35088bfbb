#include "request.h"

#include <stdlib.h>

#include "options.h"
#include "replay.h"
#include "status.h"
#include "values.h"

Request *new_request(OrtSession *session, const OrtRunOptions *options) {
    size_t inputs = session->inputs.count, outputs = session->outputs.count;
    size_t arrays = (inputs + outputs) * sizeof(OrtValue *) + outputs * sizeof(Place);
    Request *request = zeroed(1, sizeof(Request) + arrays);
    request->session = retain_session(session);
    request->options = retain_run_options(options);
    request->inputs = (OrtValue **)(request + 1);
    request->outputs = request->inputs + inputs;
    request->places = (Place *)(request->outputs + outputs);
    for (size_t i = 0; i < outputs; i++) request->places[i] = NOWHERE;
    return request;
}

void release_request(Request *request) {
    OrtSession *session = request->session;
    for (size_t i = 0; i < session->inputs.count; i++) ReleaseValue(request->inputs[i]);
    for (size_t i = 0; i < session->outputs.count; i++) ReleaseValue(request->outputs[i]);
    ReleaseRunOptions(request->options);
    ReleaseSession(session);
    free(request);
}

static OrtStatus *check_type(const Ports *ports, size_t position, const OrtValue *value) {
    const Port *port = &ports->items[position];
    if (!value) return invalid("The value of the %s \"%s\" is null.", ports->side, port->name);
    if (conforms(value, port->type)) return NULL;
    char *declared = spell_type(port->type), *given = spell_type_of(value);
    OrtStatus *status = invalid("The %s \"%s\" must be a %s, but is a %s. Make it with that type.",
                                ports->side, port->name, declared, given);
    free(declared);
    free(given);
    return status;
}

OrtStatus *check_input(const OrtSession *session, size_t position, const OrtValue *value) {
    return check_type(&session->inputs, position, value);
}

OrtStatus *check_buffer(const OrtSession *session, size_t position, const OrtValue *value) {
    TRY(check_type(&session->outputs, position, value));
    if (value->kind == KIND_TENSOR) return NULL;
    return invalid("The output \"%s\" is not a tensor, so a run must allocate it. Pass null.",
                   session->outputs.items[position].name);
}

OrtStatus *execute(Request *request) {
    OrtSession *session = request->session;
    OrtStatus *status;
    examine(request);
    if (replay(request, &status)) return status;

    const Logger *outer = set_thread_logger(&session->logger);
    status = IN_PYTHON(run, session->model, request);
    set_thread_logger(outer);
    if (request->recording) add_replay(session, request->recording);
    return status;
}
