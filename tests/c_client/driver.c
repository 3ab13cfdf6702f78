/* Makes the calls of the C client that driver.py asks for.
 *
 * A command is a count and that many words, and a reply is words and a mark. A word is its length and its bytes. Each
 * has an allocation of its own, so that the sanitizer sees a read past its end.
 */
#define _POSIX_C_SOURCE 200809L
#include <fieldmodel.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#else
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>
#endif

#define MOST 256

static char *words[MOST];
static uint32_t sizes[MOST], word_count;
static fm_client *client;
static fm_result *result;
static fm_stream *stream;
static char *buffers[MOST];
/* The client's allocation of this number fails. It is compiled to call these three. */
static long doomed;

void *test_malloc(size_t size) { return --doomed ? malloc(size) : NULL; }
void *test_calloc(size_t count, size_t size) { return --doomed ? calloc(count, size) : NULL; }
void *test_realloc(void *data, size_t size) { return --doomed ? realloc(data, size) : NULL; }

static int read_command(void) {
    while (word_count) free(words[--word_count]);
    if (fread(&word_count, 4, 1, stdin) != 1) return 0;
    for (uint32_t i = 0; i < word_count; i++) {
        if (fread(&sizes[i], 4, 1, stdin) != 1) abort();
        words[i] = calloc(sizes[i] + 1, 1);
        if (fread(words[i], 1, sizes[i], stdin) != sizes[i]) abort();
    }
    return 1;
}

static void put(const void *data, size_t size) {
    uint32_t length = (uint32_t)size;
    fwrite(&length, 4, 1, stdout);
    if (size) fwrite(data, 1, size, stdout);
}

static void put_text(const char *text) { put(text, text ? strlen(text) : 0); }

static void put_number(double number) { put(&number, sizeof number); }

static double number(size_t word) {
    double value;
    memcpy(&value, words[word], sizeof value);
    return value;
}

static int put_status(fm_status status) {
    if (status != fm_last_status(client)) abort();
    put_text(fm_status_name(status));
    put_text(fm_last_message(client));
    return status == FM_OK;
}

static void put_result(fm_status status) {
    static const size_t item_sizes[] = {0, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1};
    if (!put_status(status)) {
        if (result->output_count || fm_prediction_id(result)) abort();
        return;
    }
    put_number((double)result->version);
    put_text(fm_prediction_id(result));
    for (const fm_tensor *each = result->outputs; each < result->outputs + result->output_count; each++) {
        const fm_bytes *strings = each->data;
        if (!fm_output(result, each->name)) abort();
        put_text(each->name);
        put_text(fm_dtype_name(each->dtype));
        put(each->shape, (size_t)each->rank * 8);
        if (each->dtype != FM_STRING) put(each->data, fm_count(each) * item_sizes[each->dtype]);
        for (size_t i = 0; each->dtype == FM_STRING && i < fm_count(each); i++) {
            if (fm_text(each, i)[strings[i].size]) abort();
            put(fm_text(each, i), strings[i].size);
        }
        if (*fm_text(each, each->dtype == FM_STRING ? fm_count(each) : 0)) abort();
    }
}

static void put_specs(const fm_spec *specs, size_t count) {
    put_number((double)count);
    for (const fm_spec *spec = specs; spec < specs + count; spec++) {
        put_text(spec->name);
        put_text(fm_dtype_name(spec->dtype));
        put(spec->shape, spec->rank < 0 ? 0 : (size_t)spec->rank * 8);
        put_number(spec->is_image);
        put_number((double)spec->label_count);
        for (size_t i = 0; i < spec->label_count; i++) put_text(spec->labels[i]);
    }
}

static void put_description(const fm_description *description) {
    if (!put_status(fm_last_status(client))) return;
    put_number((double)description->version);
    put_text(description->json);
    for (size_t i = 0; i < description->signature_count; i++) {
        const fm_signature *signature = &description->signatures[i];
        put_text(signature->name);
        put_number(signature->has_state);
        put_specs(signature->inputs, signature->input_count);
        put_specs(signature->outputs, signature->output_count);
    }
}

/* From word 5, each is a name, dtype, shape, stride, buffer, offset there, and its bytes or each of its strings. */
static size_t read_inputs(fm_tensor *inputs, fm_bytes *strings) {
    fm_tensor *input = inputs;
    for (size_t at = 5; at < word_count; input++) {
        int buffer = (int)number(at + 4);
        size_t offset = (size_t)number(at + 5);
        *input = fm_array(words[at], (fm_dtype)number(at + 1), (int)sizes[at + 2] / 8, (void *)words[at + 2], strings);
        input->stride = (size_t)number(at + 3);
        at += 6;
        for (size_t i = 0; input->dtype == FM_STRING && i < fm_count(input); i++, at++, strings++) {
            strings->data = words[at];
            strings->size = sizes[at];
        }
        if (input->dtype == FM_STRING) continue;
        input->data = buffer < 0 ? words[at] : memcpy(buffers[buffer] + offset, words[at], sizes[at]);
        at++;
    }
    return (size_t)(input - inputs);
}

static int is(const char *command) { return !strcmp(words[0], command); }

static void feedback(const char *id, const fm_options *options) {
    fm_receipt receipt;
    const char *truth = words[5];
    fm_status status = is("label")  ? fm_feedback_label(client, id, truth, options, &receipt)
                       : is("json") ? fm_feedback_json(client, id, truth, options, &receipt)
                                    : fm_feedback_numbers(client, id, (void *)truth, sizes[5] / 8, options, &receipt);
    if (!put_status(status)) return;
    put_number(receipt.is_repeat);
    put_number((double)receipt.version);
    put_number((double)receipt.rows);
    put_number((double)receipt.correct);
    put_number(receipt.error);
}

#ifndef _WIN32
static void ignore(int signal_number) { (void)signal_number; }

/* As a profiler would. */
static void interrupt_often(void) {
    struct sigaction action = {.sa_handler = ignore, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, 2000}, {0, 2000}};
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &timer, NULL);
}
#endif

/* Returns whether to go on. After the command come its subject, timeout, version and signature. */
static int obey(void) {
    static fm_tensor inputs[MOST];
    static fm_bytes strings[MOST];
    const char *subject = words[1];
    fm_options options = {number(2), (int64_t)number(3), words[4]};
    if (is("predict")) {
        put_result(fm_predict(client, subject, inputs, read_inputs(inputs, strings), &options, result));
    } else if (is("picture")) {
        put_result(fm_predict_picture(client, subject, words[5], sizes[5], &options, result));
    } else if (is("again")) {
        fm_tensor answer = result->outputs[0];
        answer.name = NULL;
        put_result(fm_predict(client, subject, &answer, 1, &options, result));
    } else if (is("copy")) {
        fm_result copy = *result;
        if (fm_prediction_id(&copy)) abort();
        put_status(fm_predict(client, subject, result->outputs, 1, &options, &copy));
    } else if (is("step")) {
        put_result(fm_stream_predict(stream, inputs, read_inputs(inputs, strings), &options, result));
    } else if (is("describe")) {
        fm_description *description = fm_describe(client, subject, &options);
        put_description(description);
        fm_description_free(description);
    } else if (is("stream")) {
        fm_stream_close(stream);
        stream = fm_stream_open(client, subject, &options);
        put_description(fm_stream_description(stream));
    } else if (is("reset")) {
        fm_stream_reset(stream, &options);
        put_description(fm_stream_description(stream));
    } else if (is("label") || is("json") || is("numbers")) {
        feedback(subject, &options);
    } else if (is("buffer")) {
        char **buffer = &buffers[(int)number(5)];
        fm_buffer_free(client, *buffer);
        *buffer = number(6) ? fm_buffer_new(client, (size_t)number(6)) : NULL;
        put_status(fm_last_status(client));
    } else if (is("doom")) {
        /* It says whether the last one came to pass. */
        put_text("ok");
        put_text("");
        put_number(doomed <= 0);
        doomed = (long)number(5);
#ifndef _WIN32
    } else if (is("interrupt")) {
        interrupt_often();
        put_status(FM_OK);
    } else if (is("fork")) {
        /* The child takes the commands until it is told to exit, and then the parent answers that. */
        int status = 0;
        if (fork()) wait(&status);
        put_text(status ? "failed" : "ok");
        put_text("");
#endif
    }
    return !is("exit");
}

int main(int argc, char **argv) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    const uint32_t end_of_reply = UINT32_MAX;
    setlocale(LC_ALL, "");
    client = fm_open(argc > 1 ? argv[1] : NULL);
    result = fm_result_new();
    while (read_command() && obey()) {
        fwrite(&end_of_reply, 4, 1, stdout);
        fflush(stdout);
    }
    /* A stream may be closed after its client. */
    fm_close(client);
    fm_stream_close(stream);
    fm_result_free(result);
}
