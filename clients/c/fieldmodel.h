/* The C client of a fieldmodel daemon, for Linux and Windows. docs/c-client.md is its manual.
 *
 *     fm_client *client = fm_open(NULL);
 *     fm_result *result = fm_result_new();
 *     fm_tensor frame = fm_pixels(pixels, height, width, 3, 0);
 *     if (fm_predict(client, "pets", &frame, 1, NULL, result) != FM_OK) puts(fm_last_message(client));
 *
 * Threads: there is no global state. A client and its streams may be used by one thread at a time, so open one for
 * each thread that calls. So may a result, which owes nothing to the client that filled it. Any number of threads may
 * read a description.
 *
 * Nothing here prints, exits, starts a thread, or raises or handles a signal. Text is UTF-8. Each function that frees
 * something also takes NULL.
 */
#ifndef FIELDMODEL_H
#define FIELDMODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Errors */

typedef enum fm_status {
    FM_OK = 0,
    /* Worth retrying. */
    FM_UNAVAILABLE, /* No daemon, or no proved version yet. */
    FM_BUSY,
    FM_DEADLINE_EXCEEDED,
    /* A wrong request. */
    FM_INVALID_INPUT,
    FM_TOO_LARGE,
    FM_NOT_FOUND,
    /* A stream's state is gone, and this call was not run. The next starts from the initial state. */
    FM_STATE_LOST,
    FM_MODEL_FAILURE, /* The model raised, crashed or hung on this input. */
    FM_PERMISSION_DENIED,
    FM_PROTOCOL_ERROR,
    FM_NO_MEMORY, /* In this program. */
    FM_FAILED
} fm_status;

/* Such as "invalid_input". */
const char *fm_status_name(fm_status status);

/* Tensors */

typedef enum fm_dtype {
    FM_UNKNOWN = 0, /* Only in a description. */
    FM_FLOAT16, FM_FLOAT32, FM_FLOAT64,
    FM_INT8, FM_INT16, FM_INT32, FM_INT64,
    FM_UINT8, FM_UINT16, FM_UINT32, FM_UINT64,
    FM_BOOL,  /* One byte, 0 or 1. */
    FM_STRING /* Each element is an fm_bytes: a text, or an encoded picture. */
} fm_dtype;

#define FM_MAX_RANK 32

typedef struct fm_bytes {
    const void *data;
    size_t size;
} fm_bytes;

typedef struct fm_tensor {
    const char *name; /* A model's only input needs none. */
    fm_dtype dtype;
    int rank;
    int64_t shape[FM_MAX_RANK];
    const void *data; /* Row-major. */
    /* Of an input shaped [..., height, width, channels] whose lines are padded: the bytes from one line to the next.
     * Otherwise 0. */
    size_t stride;
} fm_tensor;

/* These make an input that points at your data, and copy nothing. */
fm_tensor fm_array(const char *name, fm_dtype dtype, int rank, const int64_t *shape, const void *data);
/* One picture of any size, for an image input: uint8 [1, height, width, channels], with the model's own number of
 * channels. `stride` is the bytes from one line to the next, or 0 if the lines are not padded. */
fm_tensor fm_pixels(const void *pixels, int height, int width, int channels, size_t stride);

/* Such as "float32". */
const char *fm_dtype_name(fm_dtype dtype);
/* How many elements it has. */
size_t fm_count(const fm_tensor *tensor);
/* An element of an output, whatever its numeric type. NaN past the end. */
double fm_number(const fm_tensor *tensor, size_t index);
/* An element of an FM_STRING output, such as a detector's label, with a zero after it. Empty past the end. */
const char *fm_text(const fm_tensor *tensor, size_t index);

/* Clients */

typedef struct fm_client fm_client;

/* A call's options. Pass NULL, or leave a field 0, for the default. */
typedef struct fm_options {
    double timeout;        /* In seconds, for the whole call. The default is 60. */
    int64_t version;       /* Fail unless this version is live, or in a stream's step is the stream's. */
    const char *signature; /* The default is the model's first. */
} fm_options;

/* `socket` is the daemon's, or NULL for FIELDMODEL_SOCKET or else the usual one. It connects at the first call, so it
 * returns NULL only if memory has run out. If the daemon restarts, a call waits up to 10 s (30 s on Windows) and is
 * sent again. */
fm_client *fm_open(const char *socket);
/* Frees its buffers too. */
void fm_close(fm_client *client);

/* How the latest call on this client or its streams ended. The message names the cause and the fix, and is good until
 * the next call. */
fm_status fm_last_status(const fm_client *client);
const char *fm_last_message(const fm_client *client);

/* Predictions */

/* Make one with fm_result_new, and use it for many calls. It holds its own copy of an answer, until it is next used.
 * After a call that failed, it has no outputs. */
typedef struct fm_result {
    int64_t version; /* The one that answered. */
    size_t output_count;
    const fm_tensor *outputs;
    void *internal;
} fm_result;

/* NULL if memory has run out. */
fm_result *fm_result_new(void);
void fm_result_free(fm_result *result);
/* NULL if there is none of that name. */
const fm_tensor *fm_output(const fm_result *result, const char *name);
/* For feedback. It is made when it is first asked for. NULL after a call that failed, or if memory has run out. */
const char *fm_prediction_id(fm_result *result);

fm_status fm_predict(fm_client *client, const char *model, const fm_tensor *inputs, size_t input_count,
                     const fm_options *options, fm_result *result);
/* `file` is the bytes of a JPEG, a PNG or the like. */
fm_status fm_predict_picture(fm_client *client, const char *model, const void *file, size_t size,
                             const fm_options *options, fm_result *result);

/* Buffers */

/* Memory that the model's process can read, aligned to a page and full of zeros. Have the camera or decoder write into
 * it: an input that lies there is not copied. Leave it unchanged during a call. It outlives updates and restarts.
 * NULL on failure. */
void *fm_buffer_new(fm_client *client, size_t size);
void fm_buffer_free(fm_client *client, void *buffer);

/* Descriptions */

/* An input or an output. */
typedef struct fm_spec {
    const char *name;
    fm_dtype dtype;
    int rank;                   /* -1 if it is not known. */
    int64_t shape[FM_MAX_RANK]; /* -1 is a free size. */
    int is_image;               /* It also takes uint8 pixels and encoded pictures. */
    size_t label_count;
    const char *const *labels; /* By class number. */
} fm_spec;

typedef struct fm_signature {
    const char *name;
    size_t input_count;
    const fm_spec *inputs;
    size_t output_count;
    const fm_spec *outputs;
    int has_state; /* It answers only in a stream. */
} fm_signature;

typedef struct fm_description {
    int64_t version;
    size_t signature_count;
    const fm_signature *signatures; /* The first is the default. */
    const char *json;               /* All that the daemon said. */
} fm_description;

/* Of the live version. NULL on failure. */
fm_description *fm_describe(fm_client *client, const char *model, const fm_options *options);
void fm_description_free(fm_description *description);

/* Streams */

/* The daemon carries a model's state from one step to the next, on one version. */
typedef struct fm_stream fm_stream;

/* NULL on failure. */
fm_stream *fm_stream_open(fm_client *client, const char *model, const fm_options *options);
/* One step. If it fails, the state has not moved, unless the status is FM_STATE_LOST. */
fm_status fm_stream_predict(fm_stream *stream, const fm_tensor *inputs, size_t input_count, const fm_options *options,
                            fm_result *result);
/* Starts again from the initial state, on the live version. A stream that was opened with a version stays on that. */
fm_status fm_stream_reset(fm_stream *stream, const fm_options *options);
/* Of the version that it is on. It is the stream's, and good until the next step or reset. */
const fm_description *fm_stream_description(const fm_stream *stream);
void fm_stream_close(fm_stream *stream);

/* Feedback */

typedef struct fm_receipt {
    int is_repeat; /* The same had been said before, and is not counted again. */
    int64_t version;
    int64_t rows;    /* Those that were scored. */
    int64_t correct; /* Of a classifier, how many of them. Otherwise -1. */
    double error;    /* Of a regression, the mean absolute error. Otherwise -1. */
} fm_receipt;

/* Each says what was right for the prediction with this id. `receipt` may be NULL. */
fm_status fm_feedback_label(fm_client *client, const char *id, const char *label, const fm_options *options,
                            fm_receipt *receipt);
/* A class number for each row, or a regression's numbers for one row. */
fm_status fm_feedback_numbers(fm_client *client, const char *id, const double *numbers, size_t count,
                              const fm_options *options, fm_receipt *receipt);
/* Any truth, such as ["dog", null, 3] for three rows. */
fm_status fm_feedback_json(fm_client *client, const char *id, const char *truth, const fm_options *options,
                           fm_receipt *receipt);

#ifdef __cplusplus
}

/* In case this file is itself included in an extern "C". */
extern "C++" {
#include <memory>

namespace fm {

struct Free {
    void operator()(fm_client *client) const { fm_close(client); }
    void operator()(fm_result *result) const { fm_result_free(result); }
    void operator()(fm_description *description) const { fm_description_free(description); }
    void operator()(fm_stream *stream) const { fm_stream_close(stream); }
};

using Client = std::unique_ptr<fm_client, Free>;
using Result = std::unique_ptr<fm_result, Free>;
using Description = std::unique_ptr<fm_description, Free>;
using Stream = std::unique_ptr<fm_stream, Free>;

}  // namespace fm
}
#endif

#endif
