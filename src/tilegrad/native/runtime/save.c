/* Saving the state. It goes to a new file beside the old one, reaches the disk, and only then takes
 * the old one's name. So a crash or a full disk leaves one or the other, whole. */
#define _XOPEN_SOURCE 700

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"
#include "layout.h"
#include "session.h"

typedef struct {
    const char *path;
    /* The folder, with its slash, is the first `folder_length` bytes of both paths. */
    size_t folder_length;
    char partial_path[PATH_MAX];
    int descriptor;
} partial_file;

static tg_status cannot_write(const partial_file *file) {
    return tg_fail(TG_IO_ERROR, "cannot write %s: %s", file->path, strerror(errno));
}

static tg_status create(partial_file *file) {
    const char *slash = strrchr(file->path, '/');
    file->folder_length = slash ? (size_t)(slash + 1 - file->path) : 0;
    for (unsigned attempt = 0;; attempt++) {
        int length = snprintf(file->partial_path, sizeof file->partial_path, "%.*s.%ld-%u.partial",
                              (int)file->folder_length, file->path, (long)getpid(), attempt);
        if (length < 0 || (size_t)length >= sizeof file->partial_path) {
            errno = ENAMETOOLONG;
            return cannot_write(file);
        }
        file->descriptor = open(file->partial_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file->descriptor >= 0) return TG_OK;
        if (errno != EEXIST) return cannot_write(file);
    }
}

static tg_status append(const partial_file *file, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written = write(file->descriptor, (const char *)data + done, bytes - done);
        if (written < 0 && errno != EINTR) return cannot_write(file);
        if (written > 0) done += (size_t)written;
    }
    return TG_OK;
}

static tg_status append_variable(tg_session *session, const partial_file *file,
                                 const tg_variable *variable) {
    void *memory;
    size_t bytes = variable->tensor.bytes;
    tg_status status = TG_OK;
    if (!bytes) return TG_OK;
    TG_TRY(tg_map(session, variable->layout.place, bytes, TG_READ, &memory));
    tg_cursor cursor = tg_cursor_at_start(&variable->tensor, &variable->layout, memory);
    for (size_t done = 0, piece; status == TG_OK && done < bytes; done += piece) {
        piece = bytes - done < sizeof session->chunk ? bytes - done : sizeof session->chunk;
        tg_cursor_read(&cursor, session->chunk, piece);
        status = append(file, session->chunk, piece);
    }
    TG_TRY(tg_unmap(session, variable->layout.place, memory));
    return status;
}

static tg_status fill(tg_session *session, const partial_file *file) {
    const tg_model *model = session->model;
    size_t length = strlen(model->state_header);
    unsigned char prefix[8];
    for (size_t i = 0; i < sizeof prefix; i++) prefix[i] = (unsigned char)(length >> 8 * i);

    TG_TRY(append(file, prefix, sizeof prefix));
    TG_TRY(append(file, model->state_header, length));
    for (size_t i = 0; i < model->variable_count; i++)
        TG_TRY(append_variable(session, file, &model->variables[i]));
    return fsync(file->descriptor) ? cannot_write(file) : TG_OK;
}

/* Makes the new name last. The file is whole either way, so a failure here is no error. */
static void sync_folder(partial_file *file) {
    file->partial_path[file->folder_length] = '\0';
    int folder = open(file->folder_length ? file->partial_path : ".", O_RDONLY | O_CLOEXEC);
    if (folder < 0) return;
    (void)fsync(folder);
    close(folder);
}

tg_status tg_save(tg_session *session, const char *path) {
    TG_TRY(tg_check_session(session));
    if (!path) return tg_fail(TG_BAD_ARGUMENT, "the path of the state file is NULL");

    struct stat old;
    char resolved[PATH_MAX];
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return tg_fail(TG_IO_ERROR, "cannot write %s: it is not a regular file", path);

    /* A link stays a link, and a private file stays private, where the file system can do that. */
    partial_file file = {.path = exists && realpath(path, resolved) ? resolved : path};
    TG_TRY(create(&file));
    if (exists) (void)fchmod(file.descriptor, old.st_mode & 0777);

    tg_status status = fill(session, &file);
    if (close(file.descriptor) && status == TG_OK) status = cannot_write(&file);
    if (status == TG_OK && rename(file.partial_path, file.path)) status = cannot_write(&file);
    if (status == TG_OK)
        sync_folder(&file);
    else
        unlink(file.partial_path);
    return status;
}
