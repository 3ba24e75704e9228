/* The C half of native.py: measure STARTED_NS THREADS STEPS
 *
 * It opens the model, trains, predicts, saves and loads, and prints its figures as JSON.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "tilegrad_model.h"

static double milliseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void check(tg_status status) {
    if (status == TG_OK) return;
    fprintf(stderr, "%s\n", tg_last_error());
    exit(1);
}

static tg_input read_input(const char *path, size_t bytes) {
    void *data = malloc(bytes);
    FILE *file = fopen(path, "rb");
    if (!data || !file || !fread(data, bytes, 1, file)) exit(1);
    fclose(file);
    return (tg_input){data, bytes};
}

/* getrusage would also count the process that this one was forked from. */
static double peak_resident_mb(void) {
    char line[256];
    long kib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &kib);
    fclose(status);
    return kib * 1024 / 1e6;
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    if (argc != 4) return 1;
    int threads = atoi(argv[2]), steps = atoi(argv[3]);
    tg_session *session;
    check(tg_open(&session, &tilegrad_model, "state.safetensors"));
    check(tg_set_threads(session, threads));
    double start_ms = milliseconds(CLOCK_MONOTONIC) - atof(argv[1]) / 1e6;
    double start_cpu_ms = milliseconds(CLOCK_PROCESS_CPUTIME_ID);

    const tg_tensor *wanted = tg_describe(&tilegrad_model, "train")->inputs;
    tg_input batch[] = {read_input("images", wanted[0].bytes),
                        read_input("labels", wanted[1].bytes)};
    float losses[steps], scores[10];
    double times[steps], used = milliseconds(CLOCK_PROCESS_CPUTIME_ID);
    for (int step = 0; step < steps; step++) {
        double before = milliseconds(CLOCK_MONOTONIC);
        check(tg_call(session, "train", batch, 2, &(tg_output){&losses[step], sizeof *losses}, 1));
        times[step] = milliseconds(CLOCK_MONOTONIC) - before;
    }
    used = (milliseconds(CLOCK_PROCESS_CPUTIME_ID) - used) / steps;
    tg_input image = {batch[0].data, batch[0].bytes / wanted[0].shape[0]};
    check(tg_call(session, "predict", &image, 1, &(tg_output){scores, sizeof scores}, 1));
    check(tg_save(session, "trained.safetensors"));
    check(tg_load(session, "trained.safetensors"));

    qsort(times, steps, sizeof *times, by_size);
    printf("{\"start_ms\": %f, \"start_cpu_ms\": %f, \"planned_mb\": %f, \"resident_mb\": %f, "
           "\"first_loss\": %f, \"last_loss\": %f, \"step_ms\": %f, \"step_cpu_ms\": %f}\n",
           start_ms, start_cpu_ms, tg_planned_bytes(&tilegrad_model, threads) / 1e6,
           peak_resident_mb(), losses[0], losses[steps - 1], times[steps / 2], used);
    tg_close(session);
    return 0;
}
