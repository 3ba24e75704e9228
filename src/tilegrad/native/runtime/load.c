/* Loading the state. All of a file's header is checked before any tensor changes, and the data then
 * pass through a small buffer, so that no second copy of the state is ever in memory. */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"
#include "layout.h"
#include "safetensors.h"
#include "session.h"

#define LONGEST_HEADER 100000000 /* The format's own limit. */

typedef struct {
    const char *path;
    int descriptor;
    uint64_t data_start;
    char *header;
    uint64_t *starts;
} state_file;

static tg_status cannot_read(const state_file *file, const char *reason) {
    return tg_fail(TG_IO_ERROR, "cannot read %s: %s", file->path, reason);
}

static tg_status read_at(const state_file *file, uint64_t offset, void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(file->descriptor, (char *)data + done, bytes - done, (off_t)(offset + done));
        if (got == 0) return cannot_read(file, "it has shrunk meanwhile");
        if (got < 0 && errno != EINTR) return cannot_read(file, strerror(errno));
        if (got > 0) done += (size_t)got;
    }
    return TG_OK;
}

static tg_status read_header(const tg_model *model, state_file *file) {
    struct stat about;
    if (fstat(file->descriptor, &about)) return cannot_read(file, strerror(errno));
    if (!S_ISREG(about.st_mode)) return cannot_read(file, "it is not a regular file");

    unsigned char prefix[8];
    uint64_t size = (uint64_t)about.st_size, length = 0;
    if (size >= sizeof prefix) {
        TG_TRY(read_at(file, 0, prefix, sizeof prefix));
        for (size_t i = sizeof prefix; i--;) length = length << 8 | prefix[i];
    }
    if (length == 0 || length > LONGEST_HEADER || length > size - sizeof prefix)
        return tg_fail(TG_BAD_STATE, "%s is cut short, or is no safetensors file", file->path);

    file->data_start = sizeof prefix + length;
    file->header = malloc(length);
    file->starts = calloc(model->variable_count + 1, sizeof *file->starts);
    if (!file->header || !file->starts)
        return tg_fail(TG_NO_MEMORY, "there is no memory for the header of %s", file->path);
    TG_TRY(read_at(file, sizeof prefix, file->header, length));
    return tg_locate_variables(model, file->path, file->header, length, size - file->data_start,
                               file->starts);
}

static tg_status read_variable(tg_session *session, const state_file *file,
                               const tg_variable *variable, uint64_t start, void *memory) {
    size_t bytes = variable->tensor.bytes;
    uint64_t offset = file->data_start + start;
    if (!variable->layout.strides) return read_at(file, offset, memory, bytes);

    tg_cursor cursor = tg_cursor_at_start(&variable->tensor, &variable->layout, memory);
    for (size_t done = 0, piece; done < bytes; done += piece) {
        piece = bytes - done < sizeof session->chunk ? bytes - done : sizeof session->chunk;
        TG_TRY(read_at(file, offset + done, session->chunk, piece));
        tg_cursor_write(&cursor, session->chunk, piece);
    }
    return TG_OK;
}

static void restart_variable(const tg_variable *variable, unsigned char *memory) {
    size_t bytes = variable->tensor.bytes, period = sizeof variable->initial, done = 0;
    for (; done + period <= bytes; done += period) memcpy(memory + done, variable->initial, period);
    memcpy(memory + done, variable->initial, bytes - done);
}

static tg_status load_variable(tg_session *session, const state_file *file,
                               const tg_variable *variable, uint64_t start) {
    void *memory;
    tg_status status = TG_OK;
    if (!variable->tensor.bytes) return TG_OK;
    TG_TRY(tg_map(session, variable->layout.place, variable->tensor.bytes, TG_WRITE, &memory));
    if (start == TG_ABSENT)
        restart_variable(variable, memory);
    else
        status = read_variable(session, file, variable, start, memory);
    TG_TRY(tg_unmap(session, variable->layout.place, memory));
    return status;
}

static tg_status load(tg_session *session, state_file *file) {
    const tg_model *model = session->model;
    TG_TRY(read_header(model, file));

    session->folded = NULL;
    session->is_damaged = true;
    for (size_t i = 0; i < model->variable_count; i++)
        TG_TRY(load_variable(session, file, &model->variables[i], file->starts[i]));
    session->is_damaged = false;
    return TG_OK;
}

tg_status tg_load(tg_session *session, const char *path) {
    if (!session) return tg_check_session(session);
    if (!path) return tg_fail(TG_BAD_ARGUMENT, "the path of the state file is NULL");

    /* Without O_NONBLOCK, a pipe would hang here before it can be turned down. */
    state_file file = {.path = path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (file.descriptor < 0) return cannot_read(&file, strerror(errno));
    tg_status status = load(session, &file);
    free(file.header);
    free(file.starts);
    close(file.descriptor);
    return status;
}
