/* Calls one function on every batch in some files, and prints the start of each output.
 *
 *     example FUNCTION STATE INPUT... [NEW_STATE]
 *
 * There is a file for each input, with raw elements as NumPy's `tofile` writes them.
 */
#include <stdio.h>
#include <stdlib.h>

#include "@NAME@.h"

#define MOST_SHOWN 10

static void quit(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(EXIT_FAILURE);
}

static void check(tg_status status) {
    if (status != TG_OK) quit(tg_last_error());
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes + 1);
    if (!memory) quit("out of memory");
    return memory;
}

static void show(const tg_tensor *tensor, const void *data) {
    printf("%s:", tensor->name);
    for (size_t i = 0; i < MOST_SHOWN; i++) {
        if (tensor->dtype == TG_FLOAT32 && i < tensor->bytes / sizeof(float))
            printf(" %.9g", ((const float *)data)[i]);
        if (tensor->dtype == TG_INT64 && i < tensor->bytes / sizeof(int64_t))
            printf(" %lld", (long long)((const int64_t *)data)[i]);
    }
    printf("\n");
}

/* Whether there was a whole batch left in every file. */
static int read_batch(FILE **files, const tg_input *inputs, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!fread((void *)inputs[i].data, inputs[i].bytes, 1, files[i])) return 0;
    return 1;
}

static void call_on_files(tg_session *session, const tg_signature *function, char **paths) {
    size_t in = function->input_count, out = function->output_count;
    FILE *files[in + 1];
    tg_input inputs[in + 1];
    tg_output outputs[out + 1];
    for (size_t i = 0; i < in; i++) {
        inputs[i] = (tg_input){allocate(function->inputs[i].bytes), function->inputs[i].bytes};
        if (!(files[i] = fopen(paths[i], "rb"))) {
            perror(paths[i]);
            exit(EXIT_FAILURE);
        }
    }
    for (size_t i = 0; i < out; i++)
        outputs[i] = (tg_output){allocate(function->outputs[i].bytes), function->outputs[i].bytes};

    if (!read_batch(files, inputs, in)) quit("the files hold less than one batch");
    do {
        check(tg_call(session, function->name, inputs, in, outputs, out));
        for (size_t i = 0; i < out; i++) show(&function->outputs[i], outputs[i].data);
    } while (in && read_batch(files, inputs, in));

    for (size_t i = 0; i < in; i++) {
        fclose(files[i]);
        free((void *)inputs[i].data);
    }
    for (size_t i = 0; i < out; i++) free(outputs[i].data);
}

int main(int argc, char **argv) {
    const char *usage = "usage: example FUNCTION STATE INPUT... [NEW_STATE]; see @NAME@.h";
    if (argc < 3) quit(usage);
    const tg_signature *function = tg_describe(&@NAME@, argv[1]);
    if (!function) quit(tg_last_error());
    int last = 3 + (int)function->input_count;
    if (argc != last && argc != last + 1) quit(usage);

    tg_session *session;
    check(tg_open(&session, &@NAME@, argv[2]));
    call_on_files(session, function, argv + 3);
    if (argc > last) check(tg_save(session, argv[last]));
    tg_close(session);
    return EXIT_SUCCESS;
}
