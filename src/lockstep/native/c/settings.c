#include "settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "values.h"

void add_setting(Settings *settings, const char *group, const char *key, const char *text,
                 const OrtValue *tensor) {
    settings->items = grown(settings->items, settings->count, sizeof(Setting));
    settings->items[settings->count++] = (Setting){
        .group = new_text("%s", group),
        .key = new_text("%s", key),
        .text = new_text("%s", text),
        .tensor = retain_value(tensor),
    };
}

static Setting *find(const Settings *settings, const char *group, const char *key) {
    for (size_t i = 0; i < settings->count; i++) {
        Setting *setting = &settings->items[i];
        if (!strcmp(setting->key, key) && !strcmp(setting->group, group)) return setting;
    }
    return NULL;
}

void set_text(Settings *settings, const char *group, const char *key, const char *text) {
    Setting *setting = find(settings, group, key);
    if (!setting) {
        add_setting(settings, group, key, text, NULL);
        return;
    }
    char *earlier = setting->text;
    setting->text = new_text("%s", text);
    free(earlier);
}

void set_number(Settings *settings, const char *group, const char *key, int64_t number) {
    char text[sizeof "-9223372036854775808"];
    snprintf(text, sizeof text, "%" PRId64, number);
    set_text(settings, group, key, text);
}

const char *find_text(const Settings *settings, const char *group, const char *key) {
    const Setting *setting = find(settings, group, key);
    return setting ? setting->text : NULL;
}

int64_t find_number(const Settings *settings, const char *group, const char *key, int64_t absent) {
    const char *text = find_text(settings, group, key);
    return text ? strtoll(text, NULL, 10) : absent;
}

void add_settings(Settings *settings, const Settings *others) {
    for (size_t i = 0; i < others->count; i++) {
        const Setting *other = &others->items[i];
        add_setting(settings, other->group, other->key, other->text, other->tensor);
    }
}

void clear_settings(Settings *settings) {
    for (size_t i = 0; i < settings->count; i++) {
        Setting *setting = &settings->items[i];
        free(setting->group);
        free(setting->key);
        free(setting->text);
        ReleaseValue(setting->tensor);
    }
    free(settings->items);
    *settings = (Settings){0};
}

void release_settings(Settings *settings) {
    if (settings) clear_settings(settings);
    free(settings);
}
