// The names and types of a session's inputs, outputs, and initializers that may be fed.
#include "allocators.h"
#include "session.h"
#include "status.h"

static Ports ports_in(const OrtSession *session, Role role) {
    const Ports *inputs = &session->inputs;
    size_t plain = session->plain_inputs;
    if (role == ROLE_OUTPUT) return session->outputs;
    if (role == ROLE_INPUT) return (Ports){.side = "input", .items = inputs->items, .count = plain};
    return (Ports){
        .side = "overridable initializer",
        .items = inputs->items ? inputs->items + plain : NULL,
        .count = inputs->count - plain,
    };
}

static OrtStatus *port_at(const OrtSession *session, Role role, size_t index, const Port **out) {
    Ports ports = ports_in(session, role);
    if (index >= ports.count)
        return invalid("The model has no %s at the index %zu, as it has only %zu.", ports.side,
                       index, ports.count);
    *out = &ports.items[index];
    return NULL;
}

static OrtStatus *get_count(const OrtSession *session, Role role, size_t *out) {
    REQUIRE(session, out);
    *out = ports_in(session, role).count;
    return NULL;
}

static OrtStatus *get_name(const OrtSession *session, Role role, size_t index,
                           OrtAllocator *allocator, char **out) {
    REQUIRE(session, allocator, out);
    const Port *port = NULL;
    TRY(port_at(session, role, index, &port));
    return give_text(allocator, port->name, out);
}

static OrtStatus *get_type(const OrtSession *session, Role role, size_t index, Type **out) {
    REQUIRE(session, out);
    const Port *port = NULL;
    TRY(port_at(session, role, index, &port));
    *out = clone_type(port->type);
    return NULL;
}

OrtStatus *SessionGetInputCount(const OrtSession *session, size_t *out) {
    return get_count(session, ROLE_INPUT, out);
}

OrtStatus *SessionGetOutputCount(const OrtSession *session, size_t *out) {
    return get_count(session, ROLE_OUTPUT, out);
}

OrtStatus *SessionGetOverridableInitializerCount(const OrtSession *session, size_t *out) {
    return get_count(session, ROLE_INITIALIZER, out);
}

OrtStatus *SessionGetInputName(const OrtSession *session, size_t index, OrtAllocator *allocator,
                               char **out) {
    return get_name(session, ROLE_INPUT, index, allocator, out);
}

OrtStatus *SessionGetOutputName(const OrtSession *session, size_t index, OrtAllocator *allocator,
                                char **out) {
    return get_name(session, ROLE_OUTPUT, index, allocator, out);
}

OrtStatus *SessionGetOverridableInitializerName(const OrtSession *session, size_t index,
                                                OrtAllocator *allocator, char **out) {
    return get_name(session, ROLE_INITIALIZER, index, allocator, out);
}

OrtStatus *SessionGetInputTypeInfo(const OrtSession *session, size_t index, Type **out) {
    return get_type(session, ROLE_INPUT, index, out);
}

OrtStatus *SessionGetOutputTypeInfo(const OrtSession *session, size_t index, Type **out) {
    return get_type(session, ROLE_OUTPUT, index, out);
}

OrtStatus *SessionGetOverridableInitializerTypeInfo(const OrtSession *session, size_t index,
                                                    Type **out) {
    return get_type(session, ROLE_INITIALIZER, index, out);
}
