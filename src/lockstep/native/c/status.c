#include "status.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "heap.h"

struct OrtStatus {
    OrtErrorCode code;
    char *message;
};

OrtStatus *fail(OrtErrorCode code, const char *format, ...) {
    OrtStatus *status = NEW(OrtStatus, 1);
    va_list arguments;
    va_start(arguments, format);
    *status = (OrtStatus){.code = code, .message = new_text_from_list(format, arguments)};
    va_end(arguments);
    return status;
}

// `names` are separated by a comma and a space.
OrtStatus *null_argument(const char *function, const char *names, size_t number) {
    while (number--) names = strchr(names, ',') + 2;
    return invalid("%s was given null for `%.*s`.", function, (int)strcspn(names, ","), names);
}

OrtStatus *out_of_memory(size_t nbytes) {
    return fail(ORT_FAIL, "There is no room for %zu bytes. Use smaller tensors.", nbytes);
}

OrtStatus *CreateStatus(OrtErrorCode code, const char *message) {
    return fail(code, "%s", message ? message : "");
}

OrtErrorCode GetErrorCode(const OrtStatus *status) { return status ? status->code : ORT_OK; }

const char *GetErrorMessage(const OrtStatus *status) { return status ? status->message : ""; }

void ReleaseStatus(OrtStatus *status) {
    if (!status) return;
    free(status->message);
    free(status);
}
