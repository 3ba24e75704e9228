/* Trains on the Fashion-MNIST sample, saves, opens that file anew, and predicts.
 *
 *     train_lenet THREADS STEPS TESTS
 *
 * It reads raw images and labels from the working folder, and prints the share that it gets right.
 */
#include <stdio.h>
#include <stdlib.h>

#include "tilegrad_lenet.h"

enum { PIXELS = 28 * 28, CLASSES = 10 };

static void check(tg_status status) {
    if (status == TG_OK) return;
    fprintf(stderr, "%s\n", tg_last_error());
    exit(1);
}

static void read_from(FILE *file, void *data, size_t bytes) {
    if (!file || !fread(data, bytes, 1, file)) exit(2);
}

static tg_session *open_session(const char *state, int threads) {
    tg_session *session;
    check(tg_open(&session, &tilegrad_lenet, state));
    check(tg_set_threads(session, threads));
    return session;
}

static void train(tg_session *session, int steps) {
    size_t batch = tg_describe(&tilegrad_lenet, "train")->inputs[0].shape[0];
    FILE *image_file = fopen("train_images", "rb"), *label_file = fopen("train_labels", "rb");
    uint8_t images[batch][PIXELS];
    int64_t labels[batch];
    float loss;
    for (int step = 0; step < steps; step++) {
        read_from(image_file, images, sizeof images);
        read_from(label_file, labels, sizeof labels);
        tg_input inputs[] = {{images, sizeof images}, {labels, sizeof labels}};
        check(tg_set_learning_rate(session, TG_ALL_GROUPS, 0.003 * (steps - step) / steps));
        check(tg_call(session, "train", inputs, 2, &(tg_output){&loss, sizeof loss}, 1));
    }
    fclose(image_file);
    fclose(label_file);
}

static double test(tg_session *session, int count) {
    FILE *image_file = fopen("test_images", "rb"), *label_file = fopen("test_labels", "rb");
    FILE *score_file = fopen("scores", "wb");
    int right = 0;
    for (int i = 0; i < count; i++) {
        uint8_t image[PIXELS];
        int64_t label, best = 0;
        float scores[CLASSES];
        read_from(image_file, image, sizeof image);
        read_from(label_file, &label, sizeof label);
        check(tg_call(session, "predict", &(tg_input){image, sizeof image}, 1,
                      &(tg_output){scores, sizeof scores}, 1));
        for (int c = 1; c < CLASSES; c++)
            if (scores[c] > scores[best]) best = c;
        right += best == label;
        fwrite(scores, sizeof scores, 1, score_file);
    }
    fclose(image_file);
    fclose(label_file);
    fclose(score_file);
    return (double)right / count;
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    tg_session *session = open_session("state.safetensors", atoi(argv[1]));
    train(session, atoi(argv[2]));
    check(tg_save(session, "trained.safetensors"));
    tg_close(session);

    session = open_session("trained.safetensors", atoi(argv[1]));
    printf("%f\n", test(session, atoi(argv[3])));
    tg_close(session);
    return 0;
}
