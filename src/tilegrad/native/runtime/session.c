/* Opening and closing a session, and calling its functions. */
#include "session.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "layout.h"
#include "version.h"

tg_status tg_check_session(const tg_session *session) {
    if (!session) return tg_fail(TG_BAD_ARGUMENT, "the session is NULL; open one with tg_open");
    if (session->is_damaged)
        return tg_fail(TG_DAMAGED, "an earlier failure left the state half written; load it again");
    return TG_OK;
}

tg_status tg_map(tg_session *session, tg_place place, size_t bytes, tg_access access,
                 void **memory) {
    return session->model->backend->map(session->device, place, bytes, access, memory);
}

tg_status tg_unmap(tg_session *session, tg_place place, void *memory) {
    return session->model->backend->unmap(session->device, place, memory);
}

static tg_status check_model(const tg_model *model) {
    if (!model) return tg_fail(TG_BAD_ARGUMENT, "the model is NULL");
    if (model->version != TG_VERSION)
        return tg_fail(TG_BAD_ARGUMENT, "this program links exports from different versions of "
                                        "tilegrad; export them all with one");
    return TG_OK;
}

static tg_status set_constant(tg_session *session, const tg_constant *constant) {
    void *memory;
    TG_TRY(tg_map(session, constant->place, constant->bytes, TG_WRITE, &memory));
    if (constant->data)
        memcpy(memory, constant->data, constant->bytes);
    else
        memset(memory, 0, constant->bytes);
    return tg_unmap(session, constant->place, memory);
}

static tg_status start(tg_session *session, const char *state_path) {
    const tg_model *model = session->model;
    TG_TRY(model->backend->open(model, &session->device));
    for (size_t i = 0; i < model->constant_count; i++)
        TG_TRY(set_constant(session, &model->constants[i]));
    return tg_load(session, state_path);
}

tg_status tg_open(tg_session **session, const tg_model *model, const char *state_path) {
    if (!session) return tg_fail(TG_BAD_ARGUMENT, "tg_open needs a place to put the session");
    *session = NULL;
    TG_TRY(check_model(model));

    tg_session *opened = calloc(1, sizeof *opened);
    if (!opened) return tg_fail(TG_NO_MEMORY, "there is no memory for a session");
    opened->model = model;
    tg_status status = start(opened, state_path);
    if (status == TG_OK)
        *session = opened;
    else
        tg_close(opened);
    return status;
}

void tg_close(tg_session *session) {
    if (!session) return;
    if (session->device) session->model->backend->close(session->device);
    free(session);
}

size_t tg_planned_bytes(const tg_model *model, int threads) {
    if (check_model(model) != TG_OK) return 0;
    size_t bytes = model->scratch_bytes * (size_t)(threads > 1 ? threads : 1);
    for (size_t i = 0; i < model->block_count; i++) bytes += model->block_bytes[i];
    return bytes;
}

static const tg_function *find_function(const tg_model *model, const char *name) {
    for (size_t i = 0; name && i < model->function_count; i++)
        if (strcmp(model->functions[i].signature.name, name) == 0) return &model->functions[i];

    tg_fail(TG_BAD_ARGUMENT, "no function is called '%s'; the model has", name ? name : "");
    for (size_t i = 0; i < model->function_count; i++)
        tg_explain("%s '%s'", i ? "," : "", model->functions[i].signature.name);
    return NULL;
}

const tg_signature *tg_describe(const tg_model *model, const char *function) {
    const tg_function *found = check_model(model) == TG_OK ? find_function(model, function) : NULL;
    return found ? &found->signature : NULL;
}

static tg_status check_buffer(const char *role, const tg_tensor *tensor, const void *data,
                              size_t bytes) {
    if (bytes != tensor->bytes) {
        tg_fail(TG_BAD_ARGUMENT, "the %s '%s' is ", role, tensor->name);
        tg_explain_type(tensor->dtype, tensor->rank, tensor->shape);
        tg_explain(", which takes %zu bytes, not %zu", tensor->bytes, bytes);
        return TG_BAD_ARGUMENT;
    }
    if (bytes && !data) return tg_fail(TG_BAD_ARGUMENT, "the %s '%s' is NULL", role, tensor->name);
    return TG_OK;
}

static tg_status check_buffers(const tg_signature *wanted, const tg_input *inputs,
                               size_t input_count, const tg_output *outputs, size_t output_count) {
    if (!inputs) input_count = 0;
    if (!outputs) output_count = 0;
    if (input_count != wanted->input_count || output_count != wanted->output_count)
        return tg_fail(TG_BAD_ARGUMENT, "'%s' has %zu inputs and %zu outputs, not %zu and %zu",
                       wanted->name, wanted->input_count, wanted->output_count, input_count,
                       output_count);
    for (size_t i = 0; i < input_count; i++)
        TG_TRY(check_buffer("input", &wanted->inputs[i], inputs[i].data, inputs[i].bytes));
    for (size_t i = 0; i < output_count; i++)
        TG_TRY(check_buffer("output", &wanted->outputs[i], outputs[i].data, outputs[i].bytes));
    return TG_OK;
}

static tg_status upload(tg_session *session, const tg_tensor *tensor, const tg_layout *layout,
                        const void *data) {
    void *memory;
    if (!tensor->bytes) return TG_OK;
    TG_TRY(tg_map(session, layout->place, tensor->bytes, TG_WRITE, &memory));
    tg_cursor cursor = tg_cursor_at_start(tensor, layout, memory);
    tg_cursor_write(&cursor, data, tensor->bytes);
    return tg_unmap(session, layout->place, memory);
}

static tg_status download(tg_session *session, const tg_tensor *tensor, const tg_layout *layout,
                          void *data) {
    void *memory;
    if (!tensor->bytes) return TG_OK;
    TG_TRY(tg_map(session, layout->place, tensor->bytes, TG_READ, &memory));
    tg_cursor cursor = tg_cursor_at_start(tensor, layout, memory);
    tg_cursor_read(&cursor, data, tensor->bytes);
    return tg_unmap(session, layout->place, memory);
}

static tg_status read_failed_check(tg_session *session, const tg_function *function,
                                   int32_t *failed) {
    static const tg_tensor scalar = {"failed check", TG_INT32, 0, NULL, sizeof(int32_t)};
    const tg_layout layout = {function->failed_check, NULL};
    *failed = 0;
    return function->check_count ? download(session, &scalar, &layout, failed) : TG_OK;
}

tg_status tg_call(tg_session *session, const char *name, const tg_input *inputs, size_t input_count,
                  const tg_output *outputs, size_t output_count) {
    TG_TRY(tg_check_session(session));
    const tg_backend *backend = session->model->backend;
    const tg_function *function = find_function(session->model, name);
    if (!function) return TG_BAD_ARGUMENT;
    const tg_signature *signature = &function->signature;
    TG_TRY(check_buffers(signature, inputs, input_count, outputs, output_count));

    if (session->folded != function) {
        session->folded = NULL;
        TG_TRY(backend->run(session->device, function->folding));
        session->folded = function;
    }
    for (size_t i = 0; i < signature->input_count; i++)
        TG_TRY(upload(session, &signature->inputs[i], &function->inputs[i], inputs[i].data));

    /* From here on, a driver that fails may have updated some of the state. */
    int32_t failed;
    session->is_damaged = true;
    TG_TRY(backend->run(session->device, function->launches));
    TG_TRY(read_failed_check(session, function, &failed));
    for (size_t i = 0; !failed && i < signature->output_count; i++)
        TG_TRY(download(session, &signature->outputs[i], &function->outputs[i], outputs[i].data));
    session->is_damaged = false;

    if (failed < 0 || (size_t)failed > function->check_count)
        return tg_fail(TG_DEVICE_ERROR, "the device has computed nonsense");
    return failed ? tg_fail(TG_BAD_VALUE, "%s", function->checks[failed - 1]) : TG_OK;
}
