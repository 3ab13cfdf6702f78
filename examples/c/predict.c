/* Sends an image file over the native socket: predict SOCKET MODEL FILE
 *
 * Prints the reply's JSON header, and then its body as float32 values, which suits a model whose outputs are all
 * float32. A real client would parse the header for each tensor's dtype, shape and size.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

static void require(int holds, const char *problem) {
    if (!holds) {
        fprintf(stderr, "%s\n", problem);
        exit(1);
    }
}

/* Numbers on the wire are little-endian. */
static void put(FILE *out, uint64_t value, int bytes) {
    for (int i = 0; i < bytes; i++) fputc((int)(value >> 8 * i & 0xff), out);
}

static uint64_t get(FILE *in, int bytes) {
    uint64_t value = 0;
    for (int i = 0; i < bytes; i++) {
        int byte = fgetc(in);
        require(byte != EOF, "The reply was cut short.");
        value |= (uint64_t)byte << 8 * i;
    }
    return value;
}

static void send_image(FILE *out, const char *model, FILE *image) {
    require(image && fseek(image, 0, SEEK_END) == 0, "The image file cannot be read.");
    long size = ftell(image);
    rewind(image);
    char header[256];
    int length = snprintf(header, sizeof header,
                          "{\"op\":\"predict\",\"model\":\"%.100s\","
                          "\"tensors\":[{\"dtype\":\"string\",\"shape\":[1],\"size\":%ld}]}",
                          model, size + 4);
    fputs("FMW\1", out);
    put(out, length, 4);
    put(out, size + 4, 8);
    fputs(header, out);
    put(out, size, 4); /* Each string starts with its length. */
    for (int byte; (byte = fgetc(image)) != EOF;) fputc(byte, out);
    fflush(out);
}

/* Returns 1 if the reply is an error. */
static int print_reply(FILE *in) {
    char magic[4];
    require(fread(magic, 4, 1, in) == 1 && memcmp(magic, "FMW\1", 4) == 0, "That is not a fieldmodel reply.");
    uint64_t header_size = get(in, 4), body_size = get(in, 8);
    char *header = calloc(header_size + 1, 1);
    require(header && fread(header, 1, header_size, in) == header_size, "The reply was cut short.");
    puts(header);
    for (uint64_t at = 0; at + 4 <= body_size; at += 4) {
        uint32_t bits = (uint32_t)get(in, 4);
        float value;
        memcpy(&value, &bits, 4);
        printf("%g\n", value);
    }
    int failed = strstr(header, "\"error\":") != NULL;
    free(header);
    return failed;
}

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    require(argc == 4 && strlen(argv[1]) < sizeof address.sun_path, "Usage: predict SOCKET MODEL FILE");
    strcpy(address.sun_path, argv[1]);
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    require(connect(connection, (struct sockaddr *)&address, sizeof address) == 0, "No daemon answers there.");
    send_image(fdopen(connection, "w"), argv[2], fopen(argv[3], "rb"));
    return print_reply(fdopen(connection, "r"));
}
