// A list of named texts and tensors: the form in which options and metadata cross to Python.
#pragma once

#include "onnxruntime.h"

// Groups of settings. `options.py` says what each means.
#define FIELD "field"
#define ENTRY "entry"
#define PROVIDER "provider"

typedef struct {
    char *group, *key, *text;
    OrtValue *tensor;
} Setting;

// All zeros is the empty list.
typedef struct {
    Setting *items;
    size_t count;
} Settings;

// Texts are copied, and a tensor is retained.
void add_setting(Settings *settings, const char *group, const char *key, const char *text,
                 const OrtValue *tensor);
// These replace an earlier setting of the same group and key.
void set_text(Settings *settings, const char *group, const char *key, const char *text);
void set_number(Settings *settings, const char *group, const char *key, int64_t number);

// Null if there is none.
const char *find_text(const Settings *settings, const char *group, const char *key);
int64_t find_number(const Settings *settings, const char *group, const char *key, int64_t absent);

void add_settings(Settings *settings, const Settings *others);
void clear_settings(Settings *settings);
// For a list that is itself on the heap. It may be null.
void release_settings(Settings *settings);
