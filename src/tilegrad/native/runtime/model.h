/* The tables in which an export describes its memory, its launches and its state. */
#ifndef TG_MODEL_H
#define TG_MODEL_H

#include <stdbool.h>

#include "tilegrad.h"

/* The most axes of a tensor that does not lie in row-major order. */
#define TG_MOST_AXES 16

/* A session's memory is a few large blocks. Offsets are multiples of TG_ALIGNMENT. */
#define TG_ALIGNMENT 256

typedef struct {
    size_t block;
    size_t offset;
} tg_place;

/* Consecutive entries of one of the model's tables. */
typedef struct {
    uint32_t first;
    uint32_t count;
} tg_range;

/* Where a tensor lies. `strides` count elements, and are NULL for row-major order. */
typedef struct {
    tg_place place;
    const size_t *strides;
} tg_layout;

/* A CPU kernel does one group's share of a launch. */
typedef void tg_task(void *const *buffers, int64_t group, void *scratch);

/* A kernel is machine code or OpenCL C. */
typedef struct {
    tg_task *task;
    const char *source;
} tg_kernel;

/* An OpenCL kernel takes the blocks of its first `memories` places, and the offsets of the rest.
 * Its groups may be spread over several launches, each from its `first_group` on. */
typedef struct {
    uint32_t kernel;
    tg_range places;
    uint32_t groups;
    uint32_t first_group;
    uint32_t threads;
    uint32_t memories;
} tg_launch;

/* The launches in `folding` work on weights that the function does not change. What they leave
 * lasts until another function uses the same memory, or other weights are loaded.
 *
 * A function with checks leaves an int32_t at `failed_check`: zero, or one more than the position
 * of a message in `checks`. Then its kernels have left the state alone. */
typedef struct {
    tg_signature signature;
    const tg_layout *inputs;
    const tg_layout *outputs;
    tg_range folding;
    tg_range launches;
    size_t check_count;
    const char *const *checks;
    tg_place failed_check;
} tg_function;

/* A state file holds all of a part's tensors or, if the part is optional, none. */
typedef struct {
    const char *name;
    bool is_optional;
} tg_part;

/* A tensor of the state file. If its part is left out, its memory repeats `initial`. */
typedef struct {
    tg_tensor tensor;
    tg_layout layout;
    size_t part;
    unsigned char initial[8];
} tg_variable;

/* Memory that is set whenever a session is opened: to `data` or, without any, to zeros. */
typedef struct {
    tg_place place;
    size_t bytes;
    const unsigned char *data;
} tg_constant;

/* A float or a double that an optimizer reads: base + slope * the group's learning rate. */
typedef struct {
    int group;
    tg_place vector;
    size_t position;
    tg_dtype dtype;
    double base;
    double slope;
} tg_rate_term;

struct tg_model {
    /* Of the runtime that these tables are for. It must stay the first member. */
    uint32_t version;

    const struct tg_backend *backend;
    /* CPU: the name of an instruction set that the kernels need and this processor lacks. */
    const char *(*missing_feature)(void);
    /* CPU: the cores that the work is cut up for, and the scratch that each thread needs. */
    int cores;
    size_t scratch_bytes;
    /* OpenCL: the kernels are for a GPU, and not for a driver that runs them on the CPU. */
    bool needs_gpu;

    size_t block_count;
    const size_t *block_bytes;
    size_t kernel_count;
    const tg_kernel *kernels;
    size_t place_count;
    const tg_place *places;
    size_t launch_count;
    const tg_launch *launches;
    size_t function_count;
    const tg_function *functions;

    /* The JSON header of a saved state. The variables' data follow it in their order. */
    const char *state_header;
    /* What a file may leave off the front of the names, as a model's own state_dict does. */
    const char *implied_prefix;
    size_t part_count;
    const tg_part *parts;
    size_t variable_count;
    const tg_variable *variables;
    size_t constant_count;
    const tg_constant *constants;

    int group_count;
    size_t rate_term_count;
    const tg_rate_term *rate_terms;
    /* Two int32_t, the key and the draws so far, or NULL if no function draws. */
    const tg_place *random;
};

#endif
