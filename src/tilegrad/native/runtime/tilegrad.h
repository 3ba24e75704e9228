/* The interface to functions that tilegrad has exported.
 *
 * Each export defines one tg_model, which its own header declares. A session holds a model's
 * memory: the state that its functions share, and room for the largest call. One thread at a time
 * may use a session. Different sessions are independent.
 *
 * A function that fails returns a status other than TG_OK, and leaves the session and the caller's
 * buffers as they were. The exception is a disk or a driver that fails halfway through an update:
 * the session then answers TG_DAMAGED until tg_load succeeds.
 */
#ifndef TILEGRAD_H
#define TILEGRAD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tg_model tg_model;
typedef struct tg_session tg_session;

typedef enum {
    TG_OK,
    TG_BAD_ARGUMENT, /* An unknown name, or a buffer of the wrong size. */
    TG_BAD_VALUE,    /* A label or an index among the inputs is out of range. */
    TG_BAD_STATE,    /* A state file is damaged, or belongs to another model. */
    TG_IO_ERROR,     /* A file cannot be read or written. */
    TG_NO_MEMORY,    /* Memory or a thread is not to be had. */
    TG_DEVICE_ERROR, /* The processor or the OpenCL driver cannot run the kernels. */
    TG_DAMAGED       /* An earlier failure has left the state half written. */
} tg_status;

typedef enum {
    TG_BOOL,
    TG_UINT8,
    TG_INT32,
    TG_INT64,
    TG_FLOAT16,
    TG_BFLOAT16,
    TG_FLOAT32,
    TG_FLOAT64
} tg_dtype;

/* Elements are packed in row-major order, and take `bytes` in all. */
typedef struct {
    const char *name;
    tg_dtype dtype;
    size_t rank;
    const size_t *shape;
    size_t bytes;
} tg_tensor;

typedef struct {
    const char *name;
    size_t input_count;
    const tg_tensor *inputs;
    size_t output_count;
    const tg_tensor *outputs;
} tg_signature;

/* The caller's memory for one tensor. It needs no alignment. */
typedef struct {
    const void *data;
    size_t bytes;
} tg_input;

typedef struct {
    void *data;
    size_t bytes;
} tg_output;

/* Allocates all the memory that calls need, and loads the state. On failure *session is NULL. */
tg_status tg_open(tg_session **session, const tg_model *model, const char *state_path);

/* Frees a session, or does nothing with NULL. The state is not saved. */
void tg_close(tg_session *session);

/* A function's inputs and outputs, or NULL if the model has no function of that name. */
const tg_signature *tg_describe(const tg_model *model, const char *function);

/* The bytes that a session allocates for tensors and, on a CPU, for its threads' scratch. */
size_t tg_planned_bytes(const tg_model *model, int threads);

/* Runs a function to its end. It allocates nothing. */
tg_status tg_call(tg_session *session, const char *function, const tg_input *inputs,
                  size_t input_count, const tg_output *outputs, size_t output_count);

/* Sets the rate of one parameter group, numbered as in the model's header, or of all. */
#define TG_ALL_GROUPS (-1)
tg_status tg_set_learning_rate(tg_session *session, int group, double rate);

/* Restarts dropout and other random draws, as tg.manual_seed does in Python. */
tg_status tg_set_seed(tg_session *session, uint64_t seed);

/* How many threads run CPU kernels, counting the caller's. It changes no result. */
tg_status tg_set_threads(tg_session *session, int threads);

/* Writes the state as safetensors. The file is replaced whole, or not at all. A process that is
 * killed meanwhile leaves a hidden file beside it, whose name ends in ".partial". */
tg_status tg_save(tg_session *session, const char *path);

/* Reads a file from tg_save, or from tg.save in Python. It must hold all of the weights. An
 * optimizer that it leaves out starts afresh. */
tg_status tg_load(tg_session *session, const char *path);

/* What went wrong in this thread's last failed call. */
const char *tg_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
