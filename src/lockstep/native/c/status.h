// Errors. A function returns null for success, or a status that its caller owns.
#pragma once

#include "onnxruntime.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

// Returns from the calling function if `call` fails.
#define TRY(call)                                                                                  \
    do {                                                                                           \
        OrtStatus *failure = (call);                                                               \
        if (failure) return failure;                                                               \
    } while (0)

// Returns from the calling function, with the name of the first of these pointers that is null.
#define REQUIRE(...)                                                                               \
    do {                                                                                           \
        const void *required[] = {__VA_ARGS__};                                                    \
        for (size_t number = 0; number < COUNT_OF(required); number++)                             \
            if (!required[number]) return null_argument(__func__, #__VA_ARGS__, number);           \
    } while (0)

#define invalid(...) fail(ORT_INVALID_ARGUMENT, __VA_ARGS__)

OrtStatus *fail(OrtErrorCode code, const char *format, ...) __attribute__((format(printf, 2, 3)));
OrtStatus *null_argument(const char *function, const char *names, size_t number);
OrtStatus *out_of_memory(size_t nbytes);

OrtStatus *CreateStatus(OrtErrorCode code, const char *message);
const char *GetErrorMessage(const OrtStatus *status);
void ReleaseStatus(OrtStatus *status);
