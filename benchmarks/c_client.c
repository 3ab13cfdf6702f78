/* The C side of c_client.py. For each line "SIZE IN_BUFFER CALLS", it prints the seconds of each of so many calls. */
#define _POSIX_C_SOURCE 200809L
#include <fieldmodel.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Its arguments are the socket and the largest size. */
int main(int argc, char **argv) {
    if (argc != 3) return 2;
    fm_client *client = fm_open(argv[1]);
    fm_result *result = fm_result_new();
    size_t most = (size_t)atol(argv[2]);
    unsigned char *memory[] = {malloc(most), fm_buffer_new(client, most)};
    for (size_t at = 0; at < most; at++) memory[0][at] = memory[1][at] = 1;
    long size, in_buffer, calls;
    while (scanf("%ld %ld %ld", &size, &in_buffer, &calls) == 3) {
        int64_t shape[] = {1, size};
        for (long call = 0; call < calls; call++) {
            memory[in_buffer][0] = (unsigned char)call;
            double began = now();
            fm_tensor input = fm_array(NULL, FM_UINT8, 2, shape, memory[in_buffer]);
            fm_status status = fm_predict(client, "first", &input, 1, NULL, result);
            printf("%.9f ", now() - began);
            if (status != FM_OK || fm_number(result->outputs, 0) != memory[in_buffer][0]) {
                fprintf(stderr, "A call got no right answer. %s\n", fm_last_message(client));
                return 1;
            }
        }
        puts("");
        fflush(stdout);
    }
    return 0;
}
