#include "safetensors.h"

#include <inttypes.h>
#include <string.h>

#include "error.h"
#include "json.h"
#include "layout.h"

#define MOST_AXES 64

static const char *const DTYPE_NAMES[] = {
    [TG_BOOL] = "BOOL",   [TG_UINT8] = "U8",      [TG_INT32] = "I32",   [TG_INT64] = "I64",
    [TG_FLOAT16] = "F16", [TG_BFLOAT16] = "BF16", [TG_FLOAT32] = "F32", [TG_FLOAT64] = "F64",
};

/* What the header says of one tensor. */
typedef struct {
    const char *name;
    const char *dtype;
    size_t rank;
    uint64_t shape[MOST_AXES];
    uint64_t begin, end;
} entry;

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static void skip_metadata(tg_json *json) {
    if (tg_json_accept(json, "null")) return;
    for (bool more = tg_json_first(json, "{", "}"); more; more = tg_json_next(json, "}")) {
        tg_json_key(json);
        tg_json_string(json);
    }
}

static bool parse_shape(tg_json *json, entry *found) {
    found->rank = 0;
    for (bool more = tg_json_first(json, "[", "]"); more; more = tg_json_next(json, "]")) {
        if (found->rank == MOST_AXES) return false;
        found->shape[found->rank++] = tg_json_count(json);
    }
    return true;
}

static bool parse_offsets(tg_json *json, entry *found) {
    tg_json_expect(json, "[");
    found->begin = tg_json_count(json);
    tg_json_expect(json, ",");
    found->end = tg_json_count(json);
    tg_json_expect(json, "]");
    return found->begin <= found->end;
}

static bool parse_entry(tg_json *json, entry *found) {
    bool has_shape = false, has_offsets = false;
    for (bool more = tg_json_first(json, "{", "}"); more; more = tg_json_next(json, "}")) {
        const char *key = tg_json_key(json);
        if (strcmp(key, "dtype") == 0)
            found->dtype = tg_json_string(json);
        else if (strcmp(key, "shape") == 0)
            has_shape = parse_shape(json, found);
        else if (strcmp(key, "data_offsets") == 0)
            has_offsets = parse_offsets(json, found);
        else
            return false;
    }
    return !json->has_failed && found->dtype && has_shape && has_offsets;
}

static const tg_variable *find_variable(const tg_model *model, const char *prefix,
                                        const char *name) {
    for (size_t i = 0; i < model->variable_count; i++) {
        const char *own = model->variables[i].tensor.name;
        if (starts_with(own, prefix) && strcmp(own + strlen(prefix), name) == 0)
            return &model->variables[i];
    }
    return NULL;
}

/* A library that only predicts can load the state of one that trains. */
static bool is_only_for_training(const tg_model *model, const char *name) {
    if (strcmp(name, "random") == 0) return true;
    return !model->group_count && starts_with(name, "optimizer.");
}

static bool has_type_of(const entry *found, const tg_tensor *tensor) {
    if (strcmp(found->dtype, DTYPE_NAMES[tensor->dtype]) || found->rank != tensor->rank)
        return false;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        if (found->shape[axis] != tensor->shape[axis]) return false;
    return true;
}

static tg_status wrong_type(const char *path, const entry *found, const tg_tensor *tensor) {
    tg_fail(TG_BAD_STATE, "%s is another model's: '%s' must be ", path, found->name);
    tg_explain_type(tensor->dtype, tensor->rank, tensor->shape);
    tg_explain(", not %s [", found->dtype);
    for (size_t axis = 0; axis < found->rank; axis++)
        tg_explain("%s%" PRIu64, axis ? ", " : "", found->shape[axis]);
    tg_explain("]");
    return TG_BAD_STATE;
}

static tg_status locate(const tg_model *model, const char *path, const entry *found,
                        uint64_t *starts) {
    const tg_variable *variable = find_variable(model, "", found->name);
    if (!variable) variable = find_variable(model, model->implied_prefix, found->name);
    if (!variable && is_only_for_training(model, found->name)) return TG_OK;
    if (!variable)
        return tg_fail(TG_BAD_STATE, "%s is another model's: this one has no '%s'", path,
                       found->name);
    if (!has_type_of(found, &variable->tensor)) return wrong_type(path, found, &variable->tensor);
    if (found->end - found->begin != variable->tensor.bytes)
        return tg_fail(TG_BAD_STATE, "%s is damaged: '%s' has too few or too many bytes", path,
                       found->name);

    uint64_t *own = &starts[variable - model->variables];
    if (*own != TG_ABSENT)
        return tg_fail(TG_BAD_STATE, "%s is damaged: it holds '%s' twice", path, found->name);
    for (size_t i = 0; i < model->variable_count; i++) {
        const tg_tensor *other = &model->variables[i].tensor;
        if (starts[i] < found->end && found->begin < starts[i] + other->bytes)
            return tg_fail(TG_BAD_STATE, "%s is damaged: '%s' overlaps '%s'", path, found->name,
                           other->name);
    }
    *own = found->begin;
    return TG_OK;
}

static tg_status check_part(const tg_model *model, const char *path, size_t part,
                            const uint64_t *starts) {
    const char *missing = NULL;
    bool has_any = false;
    for (size_t i = 0; i < model->variable_count; i++) {
        if (model->variables[i].part != part) continue;
        if (starts[i] != TG_ABSENT)
            has_any = true;
        else if (!missing)
            missing = model->variables[i].tensor.name;
    }
    if (missing && (has_any || !model->parts[part].is_optional))
        return tg_fail(TG_BAD_STATE, "%s holds %s of '%s': it lacks '%s'", path,
                       has_any ? "only a part" : "nothing", model->parts[part].name, missing);
    return TG_OK;
}

static tg_status unreadable(const char *path) {
    return tg_fail(TG_BAD_STATE, "%s is damaged, or is no safetensors file", path);
}

tg_status tg_locate_variables(const tg_model *model, const char *path, char *header,
                              size_t header_bytes, uint64_t data_bytes, uint64_t *starts) {
    tg_json json = {header, header + header_bytes, false};
    uint64_t unclaimed = data_bytes;
    for (size_t i = 0; i < model->variable_count; i++) starts[i] = TG_ABSENT;

    for (bool more = tg_json_first(&json, "{", "}"); more; more = tg_json_next(&json, "}")) {
        entry found = {.name = tg_json_key(&json)};
        if (strcmp(found.name, "__metadata__") == 0) {
            skip_metadata(&json);
            continue;
        }
        if (!parse_entry(&json, &found)) return unreadable(path);
        if (found.end > data_bytes)
            return tg_fail(TG_BAD_STATE, "%s is cut short: it ends before '%s' does", path,
                           found.name);
        TG_TRY(locate(model, path, &found, starts));
        if (found.end - found.begin > unclaimed) return unreadable(path);
        unclaimed -= found.end - found.begin;
    }
    if (!tg_json_finish(&json) || unclaimed) return unreadable(path);

    for (size_t part = 0; part < model->part_count; part++)
        TG_TRY(check_part(model, path, part, starts));
    return TG_OK;
}
