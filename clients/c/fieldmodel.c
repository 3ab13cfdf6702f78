/* The C client. docs/wire-format.md describes what it speaks, and agent/client is the same in Python.
 *
 * A prediction goes on a lane, straight to the worker, if the daemon grants one. Whatever goes wrong on a lane, the
 * same request can be sent to the daemon instead, and whatever goes wrong with that connection, it can be sent again.
 * A connection or lane on which an answer may still come is closed, so that no call gets another's answer.
 *
 * Nothing that arrives is trusted: each size is checked against the bytes that are there, before it is used.
 *
 * The parts, each of which uses only those before it: memory, JSON, the operating system, tensors, the daemon's
 * connection, results, prediction ids, lanes, predictions, descriptions, streams, feedback.
 */
#if !defined(_WIN32) && !defined(_GNU_SOURCE)
#define _GNU_SOURCE
#endif

#include "fieldmodel.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The wire is little-endian, and this client does not swap bytes."
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define NOT_A_NUMBER ((double)NAN)

#define PREFIX_SIZE 16
#define MAX_HEADER (1u << 26)
/* On a 32-bit machine, so little that no sum of two sizes overflows. */
#define MAX_BODY ((uint64_t)1 << (sizeof(size_t) > 4 ? 32 : 30))
#define MAX_MESSAGE 65536
/* Memory that one huge message needed is not kept for the next. */
#define MAX_KEPT (1u << 25)
/* Engines use a tensor in place only if it is aligned, and their kernels read a little past its end. */
#define ALIGNMENT 64
#define MAX_SHARED 16
#define MAX_LANES 256

#define DEFAULT_SECONDS 60.0
#define LONGEST_SECONDS (7 * 24 * 3600.0)
/* How long a daemon that has answered before may be away, as for a restart, before calls stop waiting for it. */
#ifdef _WIN32
/* Nothing holds the pipe while the service restarts. */
#define RESTART_SECONDS 30.0
#else
#define RESTART_SECONDS 10.0
#endif
#define RETRY_SECONDS 0.05
/* A try that lasted this long had reached the daemon, so its failure begins a new absence. */
#define REACHED_SECONDS 1.0
/* After the daemon has refused a lane, it is not asked again for this long. */
#define REFUSAL_SECONDS 0.5

/* ---- Memory ---- */

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static size_t least_of(size_t a, size_t b) { return a < b ? a : b; }

/* Bytes that grow. If they cannot, additions are dropped and `failed` is set, so that a writer checks only once. */
typedef struct {
    char *data;
    size_t size;
    size_t capacity;
    int failed;
} bytes;

static int reserve(bytes *b, size_t more) {
    if (!b->failed && more > b->capacity - b->size) {
        size_t capacity = b->size + (more > b->size ? more : b->size) + 256;
        char *data = capacity > more ? (char *)realloc(b->data, capacity) : NULL;
        if (data) {
            b->data = data;
            b->capacity = capacity;
        }
        b->failed = !data;
    }
    return !b->failed;
}

static void clear(bytes *b) {
    if (b->capacity > MAX_KEPT) {
        free(b->data);
        b->data = NULL;
        b->capacity = 0;
    }
    b->size = 0;
    b->failed = 0;
}

static void add(bytes *b, const void *data, size_t size) {
    if (size && reserve(b, size)) {
        memcpy(b->data + b->size, data, size);
        b->size += size;
    }
}

static void add_text(bytes *b, const char *text) { add(b, text, strlen(text)); }

static void add_byte(bytes *b, unsigned value) {
    unsigned char byte = (unsigned char)value;
    add(b, &byte, 1);
}

static void add_decimal(bytes *b, uint64_t number) {
    char digits[20];
    size_t at = sizeof digits;
    do {
        digits[--at] = (char)('0' + number % 10);
    } while (number /= 10);
    add(b, digits + at, sizeof digits - at);
}

static char *copy_of(const char *text) {
    size_t size = strlen(text) + 1;
    char *copy = (char *)malloc(size);
    return copy ? (char *)memcpy(copy, text, size) : NULL;
}

/* Many allocations that end together. Once it has grown, filling it again allocates nothing. */
typedef struct block {
    struct block *earlier;
    size_t capacity;
    size_t used;
} block;

typedef struct {
    block *latest;
    int failed;
} arena;

static void *arena_take(arena *a, size_t count, size_t each) {
    block *b = a->latest;
    if (count > MAX_BODY / each) {
        a->failed = 1;
        return NULL;
    }
    size_t size = round_up(count * each, 16);
    if (!b || size > b->capacity - b->used) {
        size_t capacity = size + (b ? b->capacity : 0) + 1024;
        b = (block *)malloc(round_up(sizeof *b, 16) + capacity);
        if (!b) {
            a->failed = 1;
            return NULL;
        }
        b->earlier = a->latest;
        b->capacity = capacity;
        b->used = 0;
        a->latest = b;
    }
    b->used += size;
    return (char *)b + round_up(sizeof *b, 16) + b->used - size;
}

/* With a zero after it. */
static char *arena_copy(arena *a, const void *data, size_t size) {
    char *copy = (char *)arena_take(a, size + 1, 1);
    if (copy) {
        if (size) memcpy(copy, data, size);
        copy[size] = 0;
    }
    return copy;
}

static void free_blocks(block *b) {
    while (b) {
        block *earlier = b->earlier;
        free(b);
        b = earlier;
    }
}

static void arena_clear(arena *a) {
    if (a->latest && a->latest->capacity > MAX_KEPT) {
        free_blocks(a->latest);
        a->latest = NULL;
    } else if (a->latest) {
        free_blocks(a->latest->earlier);
        a->latest->earlier = NULL;
        a->latest->used = 0;
    }
    a->failed = 0;
}

/* ---- JSON. It is checked once, and then read where it lies. Nothing here depends on the locale. ---- */

#define MAX_DEPTH 64

/* A value's text. `at` is NULL for one that is missing, which every function here takes. */
typedef struct {
    const char *at;
    const char *end;
} json;

static const json NO_JSON = {NULL, NULL};

static int is_digit(char c) { return c >= '0' && c <= '9'; }

static const char *skip_space(const char *at, const char *end) {
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

/* The `skip` functions give the end of what starts at `at`, or NULL if it is malformed. */
static const char *skip_string(const char *at, const char *end) {
    if (at == end || *at != '"') return NULL;
    for (at++; at < end; at++) {
        if (*at == '"') return at + 1;
        if (*at == '\\' && ++at == end) break;
    }
    return NULL;
}

static const char *skip_plain(const char *at, const char *end) {
    static const char *const words[] = {"true", "false", "null"};
    if (*at == '-' || is_digit(*at)) {
        while (at < end && (is_digit(*at) || *at == '-' || *at == '+' || *at == '.' || (*at | 32) == 'e')) at++;
        return at;
    }
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        size_t length = strlen(words[i]);
        if ((size_t)(end - at) >= length && !memcmp(at, words[i], length)) return at + length;
    }
    return NULL;
}

static const char *skip_value(const char *at, const char *end, int depth) {
    if (at == end || depth > MAX_DEPTH) return NULL;
    if (*at == '"') return skip_string(at, end);
    if (*at != '{' && *at != '[') return skip_plain(at, end);
    char closer = *at == '{' ? '}' : ']';
    at = skip_space(at + 1, end);
    if (at < end && *at == closer) return at + 1;
    for (;;) {
        if (closer == '}') {
            at = skip_string(at, end);
            if (!at) return NULL;
            at = skip_space(at, end);
            if (at == end || *at != ':') return NULL;
            at = skip_space(at + 1, end);
        }
        at = skip_value(at, end, depth + 1);
        if (!at) return NULL;
        at = skip_space(at, end);
        if (at < end && *at == closer) return at + 1;
        if (at == end || *at != ',') return NULL;
        at = skip_space(at + 1, end);
    }
}

/* Missing, unless the text is exactly one value. */
static json json_parse(const char *text, size_t size) {
    json value;
    value.at = skip_space(text, text + size);
    value.end = skip_value(value.at, text + size, 0);
    return value.end && skip_space(value.end, text + size) == text + size ? value : NO_JSON;
}

/* Missing, unless it is of the kind that starts with `opener`. */
static json json_if(json value, char opener) { return value.at && *value.at == opener ? value : NO_JSON; }

/* Takes the next member from what is left of an object, or with no `key` the next item of a list. `rest` starts at the
 * opening bracket or at a comma, and ends with the closing bracket. */
static int json_next(json *rest, json *key, json *value) {
    if (!rest->at) return 0;
    const char *at = skip_space(rest->at, rest->end);
    if (at + 1 == rest->end) return 0;
    at = skip_space(at + 1, rest->end);
    if (at + 1 == rest->end) return 0;
    if (key) {
        key->at = at;
        key->end = skip_string(at, rest->end);
        at = skip_space(skip_space(key->end, rest->end) + 1, rest->end);
    }
    value->at = at;
    value->end = skip_value(at, rest->end, 0);
    rest->at = value->end;
    return 1;
}

static size_t json_length(json list) {
    size_t count = 0;
    json item;
    for (list = json_if(list, '['); json_next(&list, NULL, &item);) count++;
    return count;
}

/* The four digits of a \u escape at `at`, or -1. */
static long escaped_unit(const char *at, const char *end) {
    long unit = 0;
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return -1;
    for (int i = 2; i < 6; i++) {
        int letter = at[i] | 32;
        if (!is_digit(at[i]) && (letter < 'a' || letter > 'f')) return -1;
        unit = unit * 16 + (is_digit(at[i]) ? at[i] - '0' : letter - 'a' + 10);
    }
    return unit;
}

/* Decodes a byte or an escape of a string, and moves past it. It never writes more bytes than it has read. */
static size_t unescape(const char **at, const char *end, char *out) {
    static const char letters[] = "bfnrt", meanings[] = "\b\f\n\r\t";
    if (**at != '\\') {
        *out = *(*at)++;
        return 1;
    }
    long code = escaped_unit(*at, end);
    if (code < 0) {
        const char *letter = (const char *)memchr(letters, (*at)[1], 5);
        *out = letter ? meanings[letter - letters] : (*at)[1];
        *at += 2;
        return 1;
    }
    *at += 6;
    long low = escaped_unit(*at, end);
    if (code >> 10 == 0x36 && low >= 0xdc00 && low <= 0xdfff) {
        code = 0x10000 + ((code & 0x3ff) << 10) + (low & 0x3ff);
        *at += 6;
    }
    size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3f));
    out[0] = (char)(size == 1 ? code : (0xf00 >> size & 0xf0) | code);
    return size;
}

static int json_is(json value, const char *text) {
    if (!json_if(value, '"').at) return 0;
    for (const char *at = value.at + 1; at < value.end - 1;) {
        char decoded[4];
        size_t size = unescape(&at, value.end - 1, decoded);
        for (size_t i = 0; i < size; i++, text++) {
            if (!*text || *text != decoded[i]) return 0;
        }
    }
    return !*text;
}

/* Missing too if it is null. */
static json json_get(json object, const char *name) {
    json key, value;
    for (object = json_if(object, '{'); json_next(&object, &key, &value);) {
        if (json_is(key, name)) return *value.at == 'n' ? NO_JSON : value;
    }
    return NO_JSON;
}

/* Empty if it is no string. NULL if memory has run out. */
static const char *json_text(json value, arena *a) {
    if (!json_if(value, '"').at) return "";
    char *text = (char *)arena_take(a, (size_t)(value.end - value.at), 1);
    if (!text) return NULL;
    char *out = text;
    for (const char *at = value.at + 1; at < value.end - 1;) out += unescape(&at, value.end - 1, out);
    *out = 0;
    return text;
}

/* Whether it is a whole number from 0 to `most`. */
static int json_unsigned(json value, uint64_t most, uint64_t *number) {
    *number = 0;
    for (const char *at = value.at; at != value.end; at++) {
        uint64_t digit = (uint64_t)(*at - '0');
        if (!is_digit(*at) || digit > most || *number > (most - digit) / 10) return 0;
        *number = *number * 10 + digit;
    }
    return value.at != NULL;
}

/* -1 unless it is a whole number that is not negative. */
static int64_t json_natural(json value) {
    uint64_t number;
    return json_unsigned(value, INT64_MAX, &number) ? (int64_t)number : -1;
}

/* -1 unless it is a number that is not negative. strtod would want the locale's decimal point, so it gets none. */
static double json_real(json value) {
    char text[64];
    size_t size = 0;
    long exponent = 0;
    int in_fraction = 0;
    const char *at = value.at;
    if (!at || !is_digit(*at) || value.end - at > 40) return -1;
    for (; at < value.end && (*at | 32) != 'e'; at++) {
        exponent -= in_fraction;
        if (*at == '.') in_fraction = 1;
        else text[size++] = *at;
    }
    if (at < value.end && value.end - at < 7) {
        char written[8] = {0};
        memcpy(written, at + 1, (size_t)(value.end - at - 1));
        exponent += strtol(written, NULL, 10);
    }
    snprintf(text + size, sizeof text - size, "e%ld", exponent);
    return strtod(text, NULL);
}

static void add_string(bytes *b, const char *text) {
    add_byte(b, '"');
    for (; *text; text++) {
        unsigned char c = (unsigned char)*text;
        if (c < 32 || c == '"' || c == '\\') {
            add_text(b, "\\u00");
            add_byte(b, '0' + c / 16u);
            add(b, &"0123456789abcdef"[c % 16], 1);
        } else {
            add_byte(b, c);
        }
    }
    add_byte(b, '"');
}

static void add_real(bytes *b, double number) {
    char text[48];
    snprintf(text, sizeof text, "%.17g", number);
    for (const char *at = text; *at; at++) {
        /* The locale's decimal point may be a comma, or several bytes. */
        if (is_digit(*at) || strchr("+-e", *at)) add(b, at, 1);
        else if (is_digit(at[1])) add_byte(b, '.');
    }
}

static void add_key(bytes *b, const char *name) {
    add_text(b, ",\"");
    add_text(b, name);
    add_text(b, "\":");
}

/* Left out if it is NULL or empty. */
static void add_text_field(bytes *b, const char *name, const char *text) {
    if (text && *text) {
        add_key(b, name);
        add_string(b, text);
    }
}

static void add_number_field(bytes *b, const char *name, uint64_t number) {
    add_key(b, name);
    add_decimal(b, number);
}

/* ---- The operating system. Both have the same functions, which Linux's describes. ---- */

typedef enum {
    IO_DONE,
    IO_CUT_SHORT, /* Bytes came, but the rest of their message, or its descriptor, found no room. */
    IO_TIMED_OUT,
    IO_DENIED,
    IO_UNTRUSTED,
    IO_CROWDED, /* The daemon is there, but takes no caller just now. */
    IO_ABSENT,
    IO_CLOSED,
    IO_BROKEN /* This program is short of something. */
} io;

/* Shared memory. */
typedef struct {
    char *data;
    size_t size;
} region;

#ifdef _WIN32

#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

typedef HANDLE handle;
#define NO_HANDLE INVALID_HANDLE_VALUE
/* No handle can be passed on a pipe. */
#define CAN_SHARE_BUFFERS 0

#define PIPES "\\\\.\\pipe\\"
/* A lane's section has a half for each side. Each starts with a page that holds the size of the region after it. */
#define HALF ((size_t)1 << 27)
#define PAGE 4096
#define MAX_REGION (HALF - 2 * PAGE)

static double now(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart / (double)per_second.QuadPart;
}

static void pause_for(double seconds) { Sleep((DWORD)(seconds * 1000)); }

static long process_id(void) { return (long)GetCurrentProcessId(); }

static void close_handle(handle *h) {
    if (*h != NO_HANDLE) CloseHandle(*h);
    *h = NO_HANDLE;
}

/* No other process holds it, so closing it is enough. */
static void end_connection(handle h) { (void)h; }

static WCHAR *wide_text(arena *a, const char *text) {
    int size = MultiByteToWideChar(CP_UTF8, 0, text, -1, NULL, 0);
    WCHAR *wide = (WCHAR *)arena_take(a, (size_t)size, sizeof *wide);
    return wide && MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, size) ? wide : NULL;
}

static char *narrow_text(arena *a, const WCHAR *wide) {
    int size = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
    char *text = (char *)arena_take(a, (size_t)size, 1);
    return text && WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, size, NULL, NULL) ? text : NULL;
}

static const char *variable(arena *a, const WCHAR *name) {
    DWORD size = GetEnvironmentVariableW(name, NULL, 0);
    WCHAR *value = size > 1 ? (WCHAR *)arena_take(a, size, sizeof *value) : NULL;
    return value && GetEnvironmentVariableW(name, value, size) == size - 1 ? narrow_text(a, value) : NULL;
}

/* A socket that is no pipe's name stands for the pipe that is named after a hash of its full path. */
static WCHAR *pipe_name(arena *a, const char *socket) {
    WCHAR *given = wide_text(a, socket);
    if (!given || !_strnicmp(socket, PIPES, strlen(PIPES))) return given;
    DWORD size = GetFullPathNameW(given, 0, NULL, NULL);
    WCHAR *full = (WCHAR *)arena_take(a, size, sizeof *full);
    const char *path = full && GetFullPathNameW(given, size, full, NULL) < size ? narrow_text(a, full) : NULL;
    if (!path) return NULL;
    uint64_t hash = 0xcbf29ce484222325u;
    for (; *path; path++) {
        hash ^= (unsigned char)(*path >= 'A' && *path <= 'Z' ? *path | 32 : *path);
        hash *= 0x100000001b3u;
    }
    char name[64];
    snprintf(name, sizeof name, PIPES "fieldmodel-%08x%08x", (unsigned)(hash >> 32), (unsigned)hash);
    return wide_text(a, name);
}

/* This user's daemon if there is one, and otherwise the service. It ends with a zero. */
static void add_address(bytes *b, const char *given) {
    arena scratch = {NULL, 0};
    const char *user = variable(&scratch, L"USERNAME");
    int is_own = 0;
    if (!given) given = variable(&scratch, L"FIELDMODEL_SOCKET");
    if (!given && user) {
        add_text(b, PIPES "fieldmodel-");
        add_text(b, user);
        add_byte(b, 0);
        const WCHAR *own = b->failed ? NULL : pipe_name(&scratch, b->data);
        is_own = own && (WaitNamedPipeW(own, 1) || GetLastError() != ERROR_FILE_NOT_FOUND);
    }
    if (!is_own) {
        b->size = 0;
        add_text(b, given ? given : PIPES "fieldmodel");
        add_byte(b, 0);
    }
    b->failed |= scratch.failed;
    free_blocks(scratch.latest);
}

/* Anyone can take a name that is free. So its owner must be this account, the system, a service or administrators. */
static int is_trusted(handle h) {
    static const WELL_KNOWN_SID_TYPE trusted[] = {WinLocalSystemSid, WinLocalServiceSid, WinNetworkServiceSid,
                                                  WinBuiltinAdministratorsSid};
    static const SID_IDENTIFIER_AUTHORITY system = {SECURITY_NT_AUTHORITY};
    void *security[32], *own[32];
    PSID owner = NULL;
    DWORD size;
    BOOL is_default;
    handle token;
    if (!GetKernelObjectSecurity(h, OWNER_SECURITY_INFORMATION, security, sizeof security, &size)) return 0;
    if (!GetSecurityDescriptorOwner(security, &owner, &is_default) || !owner) return 0;
    int is_known = !memcmp(GetSidIdentifierAuthority(owner), &system, sizeof system) &&
                   *GetSidSubAuthorityCount(owner) && *GetSidSubAuthority(owner, 0) == SECURITY_SERVICE_ID_BASE_RID;
    for (size_t i = 0; i < COUNT_OF(trusted); i++) is_known |= IsWellKnownSid(owner, trusted[i]) != 0;
    if (is_known || !OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token)) return is_known;
    /* Each of these answers starts with a pointer to its account. */
    is_known = (GetTokenInformation(token, TokenUser, own, sizeof own, &size) && EqualSid(owner, own[0])) ||
               (GetTokenInformation(token, TokenOwner, own, sizeof own, &size) && EqualSid(owner, own[0]));
    CloseHandle(token);
    return is_known;
}

/* `identity` is how much of ours the other end may use. GENERIC_WRITE would ask for the right to serve the pipe too. */
static io open_pipe(const WCHAR *name, DWORD identity, handle *pipe) {
    if (!name) return IO_BROKEN;
    *pipe = CreateFileW(name, GENERIC_READ | FILE_WRITE_DATA | FILE_WRITE_ATTRIBUTES, 0, NULL, OPEN_EXISTING,
                        FILE_FLAG_OVERLAPPED | SECURITY_SQOS_PRESENT | identity, NULL);
    if (*pipe == NO_HANDLE) {
        DWORD error = GetLastError();
        return error == ERROR_PIPE_BUSY ? IO_CROWDED : error == ERROR_ACCESS_DENIED ? IO_DENIED : IO_ABSENT;
    }
    if (is_trusted(*pipe)) return IO_DONE;
    close_handle(pipe);
    return IO_UNTRUSTED;
}

static io connect_to(const char *socket, handle *connection) {
    arena scratch = {NULL, 0};
    io outcome = open_pipe(pipe_name(&scratch, socket), SECURITY_IDENTIFICATION, connection);
    free_blocks(scratch.latest);
    return outcome;
}

/* One read or write, which has ended by the time that this returns. */
static io transfer(handle h, int is_write, char *data, size_t *size, double deadline) {
    OVERLAPPED pending;
    DWORD moved = *size < MAX_KEPT ? (DWORD)*size : MAX_KEPT;
    int is_late = 0;
    memset(&pending, 0, sizeof pending);
    BOOL is_done = is_write ? WriteFile(h, data, moved, NULL, &pending) : ReadFile(h, data, moved, NULL, &pending);
    if (!is_done && GetLastError() != ERROR_IO_PENDING) return IO_CLOSED;
    if (!is_done) {
        double left = deadline - now();
        is_late = WaitForSingleObject(h, left > 0 ? (DWORD)(left * 1000) + 1 : 0) != WAIT_OBJECT_0;
        if (is_late) CancelIoEx(h, &pending);
    }
    is_done = GetOverlappedResult(h, &pending, &moved, TRUE);
    *size = moved;
    return is_done ? IO_DONE : is_late ? IO_TIMED_OUT : IO_CLOSED;
}

static io send_bytes(handle h, char *data, size_t size, handle passed, double deadline) {
    (void)passed;
    while (size) {
        size_t sent = size;
        io outcome = transfer(h, 1, data, &sent, deadline);
        if (outcome != IO_DONE) return outcome;
        data += sent;
        size -= sent;
    }
    return IO_DONE;
}

static io receive_bytes(handle h, bytes *b, handle *passed, double deadline) {
    size_t size = b->capacity - b->size;
    io outcome = now() < deadline ? transfer(h, 0, b->data + b->size, &size, deadline) : IO_TIMED_OUT;
    if (outcome == IO_DONE) b->size += size;
    (void)passed;
    return outcome;
}

static int has_news(handle h) {
    DWORD waiting;
    return !PeekNamedPipe(h, NULL, 0, NULL, &waiting, NULL) || waiting;
}

static void unmap(region *r) {
    if (r->data) UnmapViewOfFile(r->data);
    r->data = NULL;
    r->size = 0;
}

static handle create_region(region *r, size_t size) {
    handle h = CreateFileMappingW(NO_HANDLE, NULL, PAGE_READWRITE, (DWORD)((uint64_t)size >> 32), (DWORD)size, NULL);
    if (!h) return NO_HANDLE;
    r->data = (char *)MapViewOfFile(h, FILE_MAP_WRITE, 0, 0, size);
    r->size = size;
    if (!r->data) close_handle(&h);
    return h;
}

typedef struct {
    handle connection;
    region own;
    region workers;
    /* Both regions lie in this. Its pages are only reserved, until either side commits them. */
    region section;
} lane_end;

static int commit(char *data, size_t size) { return VirtualAlloc(data, size, MEM_COMMIT, PAGE_READWRITE) != NULL; }

static int grow(region *r, uint64_t size) {
    if (size <= r->size) return 1;
    if (size > MAX_REGION || !commit(r->data, (size_t)size)) return 0;
    r->size = (size_t)size;
    return 1;
}

static int join_lane(lane_end *end, json grant) {
    arena scratch = {NULL, 0};
    DWORD mode = PIPE_READMODE_MESSAGE;
    const char *pipe = json_text(json_get(grant, "pipe"), &scratch);
    const char *memory = json_text(json_get(grant, "memory"), &scratch);
    const WCHAR *name = pipe && memory && !strncmp(pipe, PIPES, strlen(PIPES)) ? wide_text(&scratch, memory) : NULL;
    int is_open = name && open_pipe(wide_text(&scratch, pipe), SECURITY_ANONYMOUS, &end->connection) == IO_DONE &&
                  SetNamedPipeHandleState(end->connection, &mode, NULL, NULL);
    handle section = is_open ? OpenFileMappingW(FILE_MAP_READ | FILE_MAP_WRITE | READ_CONTROL, FALSE, name) : NULL;
    free_blocks(scratch.latest);
    if (!section) return 0;
    char *start = is_trusted(section) ? (char *)MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, 2 * HALF) : NULL;
    CloseHandle(section);
    if (!start) return 0;
    end->section.data = start;
    end->own.data = start + PAGE;
    end->workers.data = start + HALF + PAGE;
    return commit(start, PAGE) && commit(start + HALF, PAGE);
}

static io receive_message(lane_end *end, bytes *b, handle *passed, double deadline) {
    return receive_bytes(end->connection, b, passed, deadline);
}

static int make_room(lane_end *end, size_t size, handle *fresh) {
    (void)fresh;
    if (!grow(&end->own, size)) return 0;
    *(volatile uint64_t *)(void *)end->section.data = end->own.size;
    return 1;
}

static int find_workers_region(lane_end *end, handle passed) {
    (void)passed;
    return grow(&end->workers, *(volatile uint64_t *)(void *)(end->section.data + HALF));
}

static void close_end(lane_end *end) {
    close_handle(&end->connection);
    unmap(&end->section);
    end->own = end->workers = end->section;
}

/* Pages that have been committed go only with their section. */
static void shed_large_regions(lane_end *end) {
    if (end->own.size > MAX_KEPT || end->workers.size > MAX_KEPT) close_end(end);
}

#else

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

typedef int handle;
#define NO_HANDLE (-1)
#define CAN_SHARE_BUFFERS 1

/* Older C libraries lack these names. */
enum { MEMFD_FLAGS = 3, ADD_SEALS = 1033, GET_SEALS = 1034 };
enum { SEAL_SHRINK = 2, ALL_SIZE_SEALS = 7, SEAL_FUTURE_WRITE = 16 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void pause_for(double seconds) { poll(NULL, 0, (int)(seconds * 1000)); }

static long process_id(void) { return (long)getpid(); }

static void close_handle(handle *h) {
    if (*h != NO_HANDLE) close(*h);
    *h = NO_HANDLE;
}

/* A forked child may hold the connection too, and closing alone would then not end it. */
static void end_connection(handle h) { shutdown(h, SHUT_RDWR); }

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* This user's daemon if there is one, and otherwise the system's. It ends with a zero. */
static void add_address(bytes *b, const char *given) {
    const char *runtime = variable("XDG_RUNTIME_DIR"), *state = variable("XDG_STATE_HOME"), *home = variable("HOME");
    if (!given) given = variable("FIELDMODEL_SOCKET");
    if (!given && geteuid() && (runtime || state || home)) {
        add_text(b, runtime ? runtime : state ? state : home);
        add_text(b, runtime ? "" : state ? "/fieldmodel" : "/.local/state/fieldmodel");
        add_text(b, "/fieldmodel.sock");
        add_byte(b, 0);
        if (b->failed || !access(b->data, F_OK)) return;
        b->size = 0;
    }
    add_text(b, given ? given : "/run/fieldmodel/fieldmodel.sock");
    add_byte(b, 0);
}

static io connect_to(const char *path, handle *connection) {
    struct sockaddr_un address;
    const char *name = strrchr(path, '/');
    int folder = NO_HANDLE;
    int error = 0;
    memset(&address, 0, sizeof address);
    address.sun_family = AF_UNIX;
    if (strlen(path) < sizeof address.sun_path) {
        strcpy(address.sun_path, path);
    } else {
        /* The kernel takes no address so long, but takes one that goes through a descriptor of its folder. */
        char *parent = name ? strndup(path, (size_t)(name - path)) : NULL;
        folder = parent ? open(parent, O_PATH | O_CLOEXEC) : NO_HANDLE;
        error = folder != NO_HANDLE ? 0 : parent ? errno : ENOENT;
        free(parent);
        if (!error) {
            int length = snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d%s", folder, name);
            if (length >= (int)sizeof address.sun_path) error = ENOENT;
        }
    }
    if (!error) {
        *connection = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (*connection == NO_HANDLE || connect(*connection, (struct sockaddr *)&address, sizeof address))
            error = errno;
    }
    close_handle(&folder);
    if (!error) return IO_DONE;
    close_handle(connection);
    if (error == EACCES || error == EPERM) return IO_DENIED;
    if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) return IO_BROKEN;
    return error == EAGAIN ? IO_CROWDED : IO_ABSENT;
}

static io wait_for(handle h, short event, double deadline) {
    struct pollfd wanted = {h, event, 0};
    for (double left; (left = deadline - now()) > 0;) {
        int ready = poll(&wanted, 1, (int)(left * 1000) + 1);
        if (ready > 0) return IO_DONE;
        if (ready < 0 && errno != EINTR) return IO_BROKEN;
    }
    return IO_TIMED_OUT;
}

typedef union {
    size_t alignment;
    char room[CMSG_SPACE(sizeof(int))];
} one_descriptor;

/* Sends it all, which on a lane is one message. `passed` goes with it, unless it is NO_HANDLE. */
static io send_bytes(handle h, char *data, size_t size, handle passed, double deadline) {
    while (size) {
        struct iovec part = {data, size};
        struct msghdr message;
        one_descriptor control;
        memset(&message, 0, sizeof message);
        message.msg_iov = &part;
        message.msg_iovlen = 1;
        if (passed != NO_HANDLE) {
            memset(&control, 0, sizeof control);
            message.msg_control = &control;
            message.msg_controllen = sizeof control;
            struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
            rights->cmsg_level = SOL_SOCKET;
            rights->cmsg_type = SCM_RIGHTS;
            rights->cmsg_len = CMSG_LEN(sizeof passed);
            memcpy(CMSG_DATA(rights), &passed, sizeof passed);
        }
        ssize_t sent = sendmsg(h, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent >= 0) {
            data += sent;
            size -= (size_t)sent;
            continue;
        }
        io waited = errno == EAGAIN || errno == EINTR ? wait_for(h, POLLOUT, deadline) : IO_CLOSED;
        if (waited != IO_DONE) return waited;
    }
    return IO_DONE;
}

/* Adds what comes next to `b`, as far as it has room. A descriptor that comes with it takes the place of `passed`. */
static io receive_bytes(handle h, bytes *b, handle *passed, double deadline) {
    struct iovec part = {b->data + b->size, b->capacity - b->size};
    struct msghdr message;
    one_descriptor control;
    ssize_t size;
    do {
        io waited = wait_for(h, POLLIN, deadline);
        if (waited != IO_DONE) return waited;
        memset(&message, 0, sizeof message);
        message.msg_iov = &part;
        message.msg_iovlen = 1;
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        size = recvmsg(h, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    } while (size < 0 && (errno == EAGAIN || errno == EINTR));
    if (size < 0) return IO_CLOSED;
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (rights && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
        /* Padding leaves room for a second one. */
        for (size_t at = 0; CMSG_LEN(at + sizeof *passed) <= rights->cmsg_len; at += sizeof *passed) {
            close_handle(passed);
            memcpy(passed, CMSG_DATA(rights) + at, sizeof *passed);
        }
    }
    b->size += (size_t)size;
    if (message.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) return IO_CUT_SHORT;
    return size ? IO_DONE : IO_CLOSED;
}

/* Whether a message has come, or the other end has gone. */
static int has_news(handle h) {
    struct pollfd wanted = {h, POLLIN, 0};
    return poll(&wanted, 1, 0) > 0;
}

static void unmap(region *r) {
    if (r->data) munmap(r->data, r->size);
    r->data = NULL;
    r->size = 0;
}

static int map(region *r, handle h, size_t size, int access) {
    void *data = mmap(NULL, size, access, MAP_SHARED, h, 0);
    if (data == MAP_FAILED) return 0;
    r->data = (char *)data;
    r->size = size;
    return 1;
}

/* Returns the handle by which to pass it on, or NO_HANDLE. */
static handle create_region(region *r, size_t size) {
    handle h = (int)syscall(SYS_memfd_create, "fieldmodel", MEMFD_FLAGS);
    if (h == NO_HANDLE) return h;
    if (!ftruncate(h, (off_t)size) && map(r, h, size, PROT_READ | PROT_WRITE)) {
        /* So that no model can change what the caller, or another model, reads there. Linux has it from 5.1. */
        fcntl(h, ADD_SEALS, SEAL_FUTURE_WRITE);
        if (!fcntl(h, ADD_SEALS, ALL_SIZE_SEALS)) return h;
        unmap(r);
    }
    close_handle(&h);
    return h;
}

typedef struct {
    handle connection;
    region own;
    region workers;
    /* A wait spins if it begins between these two times. */
    double paused_until;
    double brisk_until;
} lane_end;

/* Whether the lane is ready for use. Here its connection came with the grant. */
static int join_lane(lane_end *end, json grant) {
    cpu_set_t cores;
    /* On one core, spinning does not pay. */
    end->paused_until = !sched_getaffinity(0, sizeof cores, &cores) && CPU_COUNT(&cores) > 1 ? 0 : HUGE_VAL;
    (void)grant;
    return end->connection != NO_HANDLE;
}

#define SPIN_SECONDS 0.001
/* If giving the core away lasted longer than this, somebody took it. */
#define TAKEN_SECONDS 0.00005
/* The taker may keep it for long, where a sleeper would have been woken at once. Such delays may take this share of the
 * time, and so many seconds besides. */
#define LOST_SHARE 0.01
#define SPARE_SECONDS 0.01

/* Waking from sleep takes as long as a small model does. So while quick calls come back to back, this looks for the
 * answer again and again, as long as nobody else wants the core. agent/host/spinning.py has the same rules. */
static io receive_message(lane_end *end, bytes *b, handle *passed, double deadline) {
    double began = now(), time = began;
    int spins = end->paused_until <= began && began < end->brisk_until;
    while (spins && time - began < SPIN_SECONDS && !has_news(end->connection)) {
        double offered_at = now();
        sched_yield();
        time = now();
        double away = time - offered_at;
        if (away > SPIN_SECONDS) {
            double earliest = time - SPARE_SECONDS / LOST_SHARE;
            if (end->paused_until < earliest) end->paused_until = earliest;
            end->paused_until += (away < SPARE_SECONDS ? away : SPARE_SECONDS) / LOST_SHARE;
        }
        spins = away <= TAKEN_SECONDS;
    }
    io outcome = receive_bytes(end->connection, b, passed, deadline);
    time = now();
    end->brisk_until = time - began < SPIN_SECONDS ? time + SPIN_SECONDS : 0;
    return outcome;
}

/* Sees that our region has `size` bytes. If that takes a new one, `fresh` is the handle to pass and close. */
static int make_room(lane_end *end, size_t size, handle *fresh) {
    if (size <= end->own.size) return 1;
    /* With room to spare, so that sizes that creep up do not each need a new one. */
    size_t roomy = least_of(size + size / 4, MAX_KEPT);
    unmap(&end->own);
    *fresh = create_region(&end->own, roomy > size ? roomy : size);
    return *fresh != NO_HANDLE;
}

/* After each of its messages. It refuses a region that could shrink, since reading that would kill us. */
static int find_workers_region(lane_end *end, handle passed) {
    struct stat about;
    if (passed == NO_HANDLE) return 1;
    unmap(&end->workers);
    int seals = fcntl(passed, GET_SEALS);
    if (seals < 0 || !(seals & SEAL_SHRINK) || fstat(passed, &about)) return 0;
    return (uint64_t)about.st_size <= 2 * MAX_BODY && map(&end->workers, passed, (size_t)about.st_size, PROT_READ);
}

static void close_end(lane_end *end) {
    close_handle(&end->connection);
    unmap(&end->own);
    unmap(&end->workers);
}

/* After each answer. The worker does the same. */
static void shed_large_regions(lane_end *end) {
    if (end->own.size > MAX_KEPT) unmap(&end->own);
    if (end->workers.size > MAX_KEPT) unmap(&end->workers);
}

#endif

/* ---- Tensors ---- */

static const struct {
    const char *name;
    size_t size;
} DTYPES[] = {
    {"unknown", 0}, {"float16", 2}, {"float32", 4}, {"float64", 8}, {"int8", 1},   {"int16", 2}, {"int32", 4},
    {"int64", 8},   {"uint8", 1},   {"uint16", 2},  {"uint32", 4},  {"uint64", 8}, {"bool", 1},  {"string", 4},
};

const char *fm_dtype_name(fm_dtype dtype) { return DTYPES[(size_t)dtype < COUNT_OF(DTYPES) ? dtype : 0].name; }

static fm_dtype dtype_named(json name) {
    for (size_t i = 1; i < COUNT_OF(DTYPES); i++) {
        if (json_is(name, DTYPES[i].name)) return (fm_dtype)i;
    }
    return FM_UNKNOWN;
}

fm_tensor fm_array(const char *name, fm_dtype dtype, int rank, const int64_t *shape, const void *data) {
    fm_tensor tensor = {name, dtype, rank, {0}, data, 0};
    for (int axis = 0; axis < rank && axis < FM_MAX_RANK; axis++) tensor.shape[axis] = shape ? shape[axis] : -1;
    return tensor;
}

fm_tensor fm_pixels(const void *pixels, int height, int width, int channels, size_t stride) {
    fm_tensor tensor = {NULL, FM_UINT8, 4, {1, height, width, channels}, pixels, stride};
    return tensor;
}

/* Of sizes that are not negative. MAX_BODY + 1 stands for any that is larger. */
static uint64_t product(const int64_t *sizes, int count) {
    uint64_t total = 1;
    for (int i = 0; i < count; i++) {
        uint64_t size = (uint64_t)sizes[i];
        total = size && total > MAX_BODY / size ? MAX_BODY + 1 : total * size;
    }
    return total;
}

size_t fm_count(const fm_tensor *tensor) {
    return tensor && tensor->rank <= FM_MAX_RANK ? (size_t)product(tensor->shape, tensor->rank) : 0;
}

static double from_float16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent ? (double)((uint64_t)(fraction + 1024) << (exponent - 1)) : fraction;
    if (exponent == 31) size = fraction ? NOT_A_NUMBER : HUGE_VAL;
    return (bits >> 15 ? -size : size) / (1 << 24);
}

static double number_at(const fm_tensor *tensor, size_t i) {
    const void *data = tensor->data;
    switch (tensor->dtype) {
        case FM_FLOAT16: return from_float16(((const uint16_t *)data)[i]);
        case FM_FLOAT32: return (double)((const float *)data)[i];
        case FM_FLOAT64: return ((const double *)data)[i];
        case FM_INT8: return ((const int8_t *)data)[i];
        case FM_INT16: return ((const int16_t *)data)[i];
        case FM_INT32: return ((const int32_t *)data)[i];
        case FM_INT64: return (double)((const int64_t *)data)[i];
        case FM_UINT8: return ((const uint8_t *)data)[i];
        case FM_UINT16: return ((const uint16_t *)data)[i];
        case FM_UINT32: return ((const uint32_t *)data)[i];
        case FM_UINT64: return (double)((const uint64_t *)data)[i];
        case FM_BOOL: return ((const uint8_t *)data)[i] != 0;
        case FM_UNKNOWN:
        case FM_STRING:
        default: return NOT_A_NUMBER;
    }
}

double fm_number(const fm_tensor *tensor, size_t index) {
    return index < fm_count(tensor) ? number_at(tensor, index) : NOT_A_NUMBER;
}

const char *fm_text(const fm_tensor *tensor, size_t index) {
    if (index >= fm_count(tensor) || tensor->dtype != FM_STRING) return "";
    return (const char *)((const fm_bytes *)tensor->data)[index].data;
}

/* The bytes in one line of a picture. */
static size_t line_size(const fm_tensor *tensor) {
    return (size_t)product(tensor->shape + tensor->rank - 2, 2) * DTYPES[tensor->dtype].size;
}

static int is_packed(const fm_tensor *tensor) {
    return tensor->dtype != FM_STRING && (!tensor->stride || tensor->stride == line_size(tensor));
}

/* Gives an input's size on the wire, which is only known to be too large if it is over MAX_BODY. Returns what is wrong
 * with it, or NULL. */
static const char *measure(const fm_tensor *tensor, uint64_t *size) {
    if (tensor->dtype == FM_UNKNOWN || (size_t)tensor->dtype >= COUNT_OF(DTYPES)) return "its dtype is not an fm_dtype";
    if (tensor->rank < 0 || tensor->rank > FM_MAX_RANK) return "its rank must be from 0 to FM_MAX_RANK";
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 0) return "its shape has a negative size. Give each free size a value";
    }
    size_t count = fm_count(tensor);
    *size = (uint64_t)count * DTYPES[tensor->dtype].size;
    if (count && !tensor->data) return "its data is NULL";
    if (tensor->stride && (tensor->rank < 3 || tensor->dtype == FM_STRING))
        return "only numbers shaped [..., height, width, channels] have a stride. Set it to 0";
    if (tensor->stride && tensor->stride < line_size(tensor))
        return "its stride is shorter than a line. Give it in bytes, or 0 if the lines are not padded";
    for (size_t i = 0; tensor->dtype == FM_STRING && i < count && *size <= MAX_BODY; i++) {
        const fm_bytes *item = (const fm_bytes *)tensor->data + i;
        if (item->size && !item->data) return "one of its strings is NULL";
        *size += item->size < MAX_BODY ? item->size : MAX_BODY;
    }
    return NULL;
}

/* Writes an input as the wire has it, in the `size` bytes that `measure` gave. */
static void pack(const fm_tensor *tensor, char *out, size_t size) {
    const char *end = out + size;
    if (tensor->dtype == FM_STRING) {
        for (const fm_bytes *item = (const fm_bytes *)tensor->data; out < end; item++) {
            uint32_t length = (uint32_t)item->size;
            memcpy(out, &length, 4);
            if (length) memcpy(out + 4, item->data, length);
            out += 4 + item->size;
        }
        return;
    }
    size_t line = is_packed(tensor) ? size : line_size(tensor);
    for (size_t from = 0; out < end; out += line, from += tensor->stride) {
        memcpy(out, (const char *)tensor->data + from, line);
    }
}

/* Reads a list of sizes, in which any that is not a natural number becomes -1. Returns the rank, or -1. */
static int read_shape(json list, int64_t *shape) {
    int rank = 0;
    json size;
    if (!json_if(list, '[').at) return -1;
    while (json_next(&list, NULL, &size)) {
        if (rank == FM_MAX_RANK) return -1;
        shape[rank++] = json_natural(size);
    }
    return rank;
}

/* ---- The daemon's connection ---- */

typedef struct buffer {
    struct buffer *next;
    region memory;
    handle passable;
} buffer;

typedef struct lane {
    struct lane *next;
    char *model;
    lane_end end;
    double refused_until;
    /* From the grant. */
    int64_t version;
    int64_t ticket;
    uint64_t max_request;
    size_t max_shared;
    bytes issuer;
    uint64_t serial;
    /* By their number on this lane: the buffers that the worker has, and the request that last used each. */
    const buffer *shared[MAX_SHARED];
    uint64_t shared_at[MAX_SHARED];
    uint64_t requests;
} lane;

/* Where an input's bytes go. */
typedef enum { IN_BODY, IN_REGION, IN_BUFFER } storage;

typedef struct {
    size_t size;
    storage where;
    size_t buffer;
    size_t offset;
} place;

struct fm_client {
    bytes address;
    long process;
    handle connection;
    int has_connected;
    /* The most recently used first. */
    lane *lanes;
    buffer *buffers;
    /* The frames of the call under way, and a `place` for each of its inputs. */
    bytes request;
    bytes reply;
    bytes places;
    fm_status status;
    bytes message;
    /* Its owner and its streams, which may be closed in any order. */
    size_t holders;
};

/* One call of the user's, through as many requests as it takes. */
typedef struct {
    fm_client *client;
    fm_options options;
    double deadline;
    const fm_tensor *inputs;
    size_t input_count;
    place *places;
    uint64_t input_size;
    /* Of the latest reply. */
    json header;
    const char *body;
    size_t body_size;
} call;

static const char *const STATUSES[] = {
    "ok",         "unavailable",   "busy",              "deadline_exceeded", "invalid_input", "too_large", "not_found",
    "state_lost", "model_failure", "permission_denied", "protocol_error",    "no_memory",     "failed",
};

const char *fm_status_name(fm_status status) {
    return STATUSES[(size_t)status < COUNT_OF(STATUSES) ? status : FM_FAILED];
}

fm_status fm_last_status(const fm_client *client) { return client ? client->status : FM_INVALID_INPUT; }

const char *fm_last_message(const fm_client *client) {
    if (!client) return "The client is NULL.";
    if (client->status == FM_OK) return "";
    return client->message.failed ? "This program has run out of memory." : client->message.data;
}

#ifdef __GNUC__
__attribute__((format(printf, 3, 4)))
#endif
static fm_status fail(fm_client *client, fm_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    clear(&client->message);
    if (reserve(&client->message, size)) {
        va_start(arguments, format);
        vsnprintf(client->message.data, size, format, arguments);
        va_end(arguments);
    }
    return client->status = status;
}

static fm_status out_of_memory(fm_client *client) {
    client->message.failed = 1;
    return client->status = FM_NO_MEMORY;
}

static fm_status malformed(fm_client *client, const char *why) {
    close_handle(&client->connection);
    return fail(client, FM_PROTOCOL_ERROR, "The reply from %s is malformed: %s.", client->address.data, why);
}

static fm_status timed_out(const call *c) {
    const char *address = c->client->address.data;
    return fail(c->client, FM_DEADLINE_EXCEEDED, "No answer from %s within %g s.", address, c->options.timeout);
}

static void close_lane(lane *l) {
    close_end(&l->end);
    memset(l->shared, 0, sizeof l->shared);
    memset(l->shared_at, 0, sizeof l->shared_at);
}

static void free_lanes(lane **first) {
    while (*first) {
        lane *l = *first;
        *first = l->next;
        close_lane(l);
        free(l->issuer.data);
        free(l->model);
        free(l);
    }
}

static void hang_up(fm_client *client) {
    close_handle(&client->connection);
    free_lanes(&client->lanes);
}

/* After a fork the parent still uses the connections, and would get our answers. */
static void leave_parent(fm_client *client) {
    long process = process_id();
    if (client->process != process) hang_up(client);
    client->process = process;
}

fm_client *fm_open(const char *socket) {
    fm_client *client = (fm_client *)calloc(1, sizeof *client);
    if (!client) return NULL;
    client->connection = NO_HANDLE;
    client->holders = 1;
    add_address(&client->address, socket && *socket ? socket : NULL);
    if (!client->address.failed) return client;
    fm_close(client);
    return NULL;
}

void fm_close(fm_client *client) {
    if (!client || --client->holders) return;
    hang_up(client);
    while (client->buffers) fm_buffer_free(client, client->buffers->memory.data);
    free(client->address.data);
    free(client->request.data);
    free(client->reply.data);
    free(client->places.data);
    free(client->message.data);
    free(client);
}

/* `subject` is the model or id that the call is about. */
static fm_status begin(call *c, fm_client *client, const char *subject, const fm_options *options) {
    memset(c, 0, sizeof *c);
    if (!client) return FM_INVALID_INPUT;
    c->client = client;
    if (options) c->options = *options;
    if (!subject) return fail(client, FM_INVALID_INPUT, "The model's name or the prediction's id is NULL.");
    if (!(c->options.timeout >= 0) || c->options.version < 0)
        return fail(client, FM_INVALID_INPUT, "The timeout and the version must be positive, or 0 for the default.");
    if (c->options.timeout == 0) c->options.timeout = DEFAULT_SECONDS;
    if (c->options.timeout > LONGEST_SECONDS) c->options.timeout = LONGEST_SECONDS;
    c->deadline = now() + c->options.timeout;
    leave_parent(client);
    return client->status = FM_OK;
}

/* Starts the request's frame. Fields are then added to the bytes that it returns. */
static bytes *begin_header(fm_client *client, const char *op) {
    static const char prefix[PREFIX_SIZE] = "FMW\1";
    bytes *b = &client->request;
    clear(b);
    add(b, prefix, sizeof prefix);
    add_text(b, "{\"op\":");
    add_string(b, op);
    return b;
}

/* The same for a request to the daemon, which unlike a lane must be told what it is about. */
static bytes *begin_request(const call *c, const char *op, const char *model, int64_t version) {
    bytes *b = begin_header(c->client, op);
    add_text_field(b, "model", model);
    if (version) add_number_field(b, "version", (uint64_t)version);
    /* As whole microseconds with an exponent, which is quicker to write than a fraction. */
    add_number_field(b, "timeout", (uint64_t)(c->options.timeout * 1e6) + 1);
    add_text(b, "e-6");
    return b;
}

static void end_header(bytes *b, uint64_t body_size) {
    add_byte(b, '}');
    /* So that the body is aligned. */
    add(b, "                ", round_up(b->size, 16) - b->size);
    if (b->failed) return;
    uint32_t header_size = (uint32_t)(b->size - PREFIX_SIZE);
    memcpy(b->data + 4, &header_size, 4);
    memcpy(b->data + 8, &body_size, 8);
}

/* Of the frame whose prefix this is. 0 if it is none. */
static uint64_t frame_size(const char *prefix, uint32_t *header_size) {
    uint64_t body_size;
    memcpy(header_size, prefix + 4, 4);
    memcpy(&body_size, prefix + 8, 8);
    if (memcmp(prefix, "FMW\1", 4) || *header_size > MAX_HEADER || body_size > MAX_BODY) return 0;
    return PREFIX_SIZE + *header_size + body_size;
}

/* Whether what was received is exactly one frame. */
static int split_reply(call *c) {
    const bytes *reply = &c->client->reply;
    uint32_t header_size;
    if (reply->size < PREFIX_SIZE || frame_size(reply->data, &header_size) != reply->size) return 0;
    c->header = json_if(json_parse(reply->data + PREFIX_SIZE, header_size), '{');
    c->body = reply->data + PREFIX_SIZE + header_size;
    c->body_size = reply->size - PREFIX_SIZE - header_size;
    return c->header.at != NULL;
}

/* `error` has a code and a message. */
static fm_status fail_as_told(fm_client *client, json error) {
    fm_status status = FM_FAILED;
    arena scratch = {NULL, 0};
    for (size_t i = 1; i < COUNT_OF(STATUSES); i++) {
        if (json_is(json_get(error, "code"), STATUSES[i])) status = (fm_status)i;
    }
    const char *message = json_text(json_get(error, "message"), &scratch);
    fail(client, status, "%s", message && *message ? message : fm_status_name(status));
    free_blocks(scratch.latest);
    return status;
}

/* One try. It also ends with IO_DONE once the reply is seen to be no frame, or there is no memory for it. */
static io exchange(call *c, handle *passed) {
    fm_client *client = c->client;
    bytes *reply = &client->reply;
    io outcome = IO_DONE;
    if (client->connection == NO_HANDLE) outcome = connect_to(client->address.data, &client->connection);
    if (outcome != IO_DONE) return outcome;
    client->has_connected = 1;
    outcome = send_bytes(client->connection, client->request.data, client->request.size, NO_HANDLE, c->deadline);
    /* The daemon hangs up on a frame that is too large, but first says why. */
    if (outcome != IO_DONE && outcome != IO_CLOSED) return outcome;
    clear(reply);
    uint32_t header_size;
    /* It grows by what arrives, whatever size the frame claims. */
    while ((reply->size < PREFIX_SIZE || reply->size < frame_size(reply->data, &header_size)) && reserve(reply, 4096)) {
        outcome = receive_bytes(client->connection, reply, passed, c->deadline);
        /* With no room for a lane's descriptor, we do without the lane. */
        if (outcome != IO_DONE && outcome != IO_CUT_SHORT) return outcome;
    }
    return IO_DONE;
}

static fm_status unavailable(fm_client *client, io why) {
    const char *address = client->address.data;
    if (why == IO_BROKEN)
        return fail(client, FM_UNAVAILABLE, "This program has too little memory, or too many open files, to call %s.",
                    address);
    return fail(client, FM_UNAVAILABLE, "No daemon answers at %s (%s). Start one, or name its socket.", address,
                why == IO_CLOSED ? "it closed the connection" : why == IO_CROWDED ? "it is crowded" : "none is there");
}

/* Sends the request until there is a reply, through a restart if need be. `passed` is then the caller's to close. */
static fm_status await_reply(call *c, handle *passed) {
    fm_client *client = c->client;
    double away_since = 0, failed_at = 0;
    if (client->request.failed) return out_of_memory(client);
    for (int tries = 0;; tries++) {
        io outcome = exchange(c, passed);
        if (outcome == IO_DONE) break;
        close_handle(&client->connection);
        close_handle(passed);
        if (outcome == IO_TIMED_OUT) return timed_out(c);
        if (outcome == IO_DENIED)
            return fail(client, FM_PERMISSION_DENIED, "This user may not open %s. Join the group that owns it.",
                        client->address.data);
        if (outcome == IO_UNTRUSTED)
            return fail(client, FM_PERMISSION_DENIED, "%s is served by another user's program, and not by a daemon.",
                        client->address.data);
        double time = now();
        int is_new = !tries || time - failed_at > REACHED_SECONDS;
        if (is_new) away_since = time;
        failed_at = time;
        double patience = client->has_connected || outcome == IO_CROWDED ? RESTART_SECONDS : 0;
        double pause = is_new ? 0 : RETRY_SECONDS;
        if (time + pause >= away_since + patience || time + pause >= c->deadline) return unavailable(client, outcome);
        pause_for(pause);
    }
    if (client->reply.failed) {
        close_handle(&client->connection);
        return out_of_memory(client);
    }
    if (!split_reply(c)) return malformed(client, "it is not one frame of fieldmodel's native wire format");
    /* After some errors the daemon hangs up. */
    if (json_get(c->header, "error").at) close_handle(&client->connection);
    return FM_OK;
}

/* The same, where a reply that tells of an error is a failure too. */
static fm_status ask(call *c) {
    handle passed = NO_HANDLE;
    fm_status status = await_reply(c, &passed);
    close_handle(&passed);
    if (status != FM_OK) return status;
    json error = json_get(c->header, "error");
    return error.at ? fail_as_told(c->client, error) : FM_OK;
}

/* ---- Results ---- */

typedef struct {
    fm_result shown;
    /* An answer goes into the spare one, since the last answer may be an input until the call has ended. */
    arena memory;
    arena spare;
    const char *id;
    /* What the id of a lane's answer is made from. */
    json issuer;
    const char *signature;
    uint64_t serial;
} answer;

fm_result *fm_result_new(void) {
    answer *a = (answer *)calloc(1, sizeof *a);
    if (!a) return NULL;
    a->shown.internal = a;
    return &a->shown;
}

/* NULL for a result that the caller has declared or copied, since that has none of the rest after it. */
static answer *answer_of(fm_result *result) { return result && result->internal == result ? (answer *)result : NULL; }

void fm_result_free(fm_result *result) {
    answer *a = answer_of(result);
    if (!a) return;
    free_blocks(a->memory.latest);
    free_blocks(a->spare.latest);
    free(a);
}

const fm_tensor *fm_output(const fm_result *result, const char *name) {
    for (size_t i = 0; result && name && i < result->output_count; i++) {
        if (!strcmp(result->outputs[i].name, name)) return &result->outputs[i];
    }
    return NULL;
}

/* Points a string tensor at each of the strings in its bytes. Returns whether they are as many as its shape says. */
static int unpack_strings(fm_tensor *tensor, char *at, size_t size, arena *memory) {
    size_t count = fm_count(tensor);
    fm_bytes *items = (fm_bytes *)arena_take(memory, count, sizeof *items);
    if (!items) return 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t length;
        if (size < 4) return 0;
        memcpy(&length, at, 4);
        if (length > size - 4) return 0;
        /* This ends the string before it. The last has a zero after it already. */
        *at = 0;
        items[i].data = at + 4;
        items[i].size = length;
        at += 4 + (size_t)length;
        size -= 4 + (size_t)length;
    }
    tensor->data = items;
    return size == 0;
}

/* Copies one tensor out of the region, or out of the body, which it uses up. */
static int read_output(fm_tensor *tensor, json described, call *c, const region *shared, arena *memory) {
    uint64_t size, offset;
    const char *from = c->body;
    memset(tensor, 0, sizeof *tensor);
    tensor->name = json_text(json_get(described, "name"), memory);
    tensor->dtype = dtype_named(json_get(described, "dtype"));
    tensor->rank = read_shape(json_get(described, "shape"), tensor->shape);
    if (!tensor->dtype || tensor->rank < 0 || !json_unsigned(json_get(described, "size"), MAX_BODY, &size)) return 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 0) return 0;
    }
    uint64_t least = (uint64_t)fm_count(tensor) * DTYPES[tensor->dtype].size;
    if (tensor->dtype == FM_STRING ? size < least : size != least) return 0;
    json where = json_get(described, "offset");
    if (where.at) {
        if (!shared || !shared->data || size > shared->size) return 0;
        if (!json_unsigned(where, shared->size - size, &offset)) return 0;
        from = shared->data + offset;
    } else {
        if (size > c->body_size) return 0;
        c->body += size;
        c->body_size -= (size_t)size;
    }
    /* Strings are read from the copy, which the worker cannot change meanwhile. */
    char *copy = arena_copy(memory, from, (size_t)size);
    tensor->data = copy;
    return copy && (tensor->dtype != FM_STRING || unpack_strings(tensor, copy, (size_t)size, memory));
}

/* Makes the latest reply the result, or says that it cannot. `l` is the lane that it came on, if any. */
static int take_answer(answer *a, call *c, const lane *l) {
    answer next;
    memset(&next, 0, sizeof next);
    next.shown.internal = a;
    arena *memory = &a->spare;
    json list = json_if(json_get(c->header, "tensors"), '['), item;
    arena_clear(memory);
    next.shown.version = l ? l->version : json_natural(json_get(c->header, "version"));
    next.shown.output_count = json_length(list);
    fm_tensor *outputs = (fm_tensor *)arena_take(memory, next.shown.output_count, sizeof *outputs);
    if (!outputs || !next.shown.output_count || next.shown.version < 0) return 0;
    next.shown.outputs = outputs;
    while (json_next(&list, NULL, &item)) {
        if (!read_output(outputs++, item, c, l ? &l->end.workers : NULL, memory)) return 0;
    }
    if (l) {
        const char *signature = c->options.signature ? c->options.signature : "";
        next.signature = arena_copy(memory, signature, strlen(signature));
        next.issuer.at = arena_copy(memory, l->issuer.data, l->issuer.size);
        next.issuer.end = next.issuer.at ? next.issuer.at + l->issuer.size : NULL;
        next.serial = l->serial;
    } else {
        next.id = json_text(json_get(c->header, "id"), memory);
    }
    if (memory->failed || c->body_size) return 0;
    next.memory = a->spare;
    next.spare = a->memory;
    *a = next;
    return 1;
}

/* So that nobody takes the last answer for this call's. */
static fm_status end_prediction(fm_result *result, fm_status status) {
    if (result && status != FM_OK) {
        result->version = 0;
        result->output_count = 0;
        result->outputs = NULL;
    }
    return status;
}

/* ---- Prediction ids. This follows model_contracts/predictions.py, and a test holds the two to the same ids. ---- */

#define MAX_ROWS 256
#define MAX_VALUES 256
#define MAX_SCORES 65536
#define NO_CLASS (-1)

/* Of the output that truth is held against. */
typedef struct {
    const fm_tensor *output;
    size_t rows;
    size_t width;
    int64_t classes[MAX_ROWS];
    size_t classes_taken;
    float values[MAX_VALUES];
    size_t values_taken;
    int is_text;
    uint64_t class_count;
} summary;

static uint32_t check_sum(const void *data, size_t size) {
    uint32_t crc = 0xffffffff;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const unsigned char *)data)[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

/* Where the row starts that is number `i` in an even sample of `taken`. */
static size_t sampled_row(const summary *s, size_t i, size_t taken) {
    return (size_t)((uint64_t)i * s->rows / taken) * s->width;
}

static void take_first_classes(summary *s) {
    size_t taken = least_of(s->rows, MAX_ROWS);
    s->is_text = s->output->dtype == FM_STRING;
    s->classes_taken = s->is_text && sampled_row(s, taken - 1, taken) >= MAX_SCORES ? 1 : taken;
    for (size_t i = 0; i < s->classes_taken; i++) {
        size_t at = sampled_row(s, i, taken);
        if (s->is_text) {
            const fm_bytes *text = (const fm_bytes *)s->output->data + at;
            s->classes[i] = check_sum(text->data, text->size);
        } else {
            double first = number_at(s->output, at);
            s->classes[i] = first >= 0 && first < 2147483648.0 ? (int64_t)first : NO_CLASS;
        }
    }
}

/* A single score is read as yes or no. */
static void take_top_classes(summary *s, double threshold) {
    s->classes_taken = least_of(s->rows, least_of(MAX_ROWS, MAX_SCORES / s->width));
    s->class_count = s->width > 2 ? s->width : 2;
    for (size_t i = 0; i < s->classes_taken; i++) {
        size_t start = sampled_row(s, i, s->classes_taken), top = 0;
        double best = number_at(s->output, start);
        for (size_t at = 1; at < s->width; at++) {
            double score = number_at(s->output, start + at);
            if (score > best) {
                best = score;
                top = at;
            }
        }
        if (isnan((float)best)) s->classes[i] = NO_CLASS;
        else s->classes[i] = s->width > 1 ? (int64_t)top : best > threshold;
    }
}

static void take_values(summary *s) {
    size_t taken = least_of(s->rows, MAX_VALUES / s->width);
    for (size_t i = 0; i < taken; i++) {
        for (size_t at = 0; at < s->width; at++) {
            double value = number_at(s->output, sampled_row(s, i, taken) + at);
            s->values[s->values_taken++] = value > -3e38 && value < 3e38 ? (float)value : NAN;
        }
    }
}

/* Whether the first row is as a softmax gives it. */
static int are_shares(const summary *s) {
    double sum = 0;
    for (size_t at = 0; at < s->width; at++) {
        if (number_at(s->output, at) < 0) return 0;
        sum += number_at(s->output, at);
    }
    return s->width > 4 && sum - 1 < 1e-5 && 1 - sum < 1e-5;
}

/* Returns whether the output can be scored. */
static int summarise(summary *s, json scored) {
    const fm_tensor *output = s->output;
    if (!fm_count(output)) return 0;
    json reading = json_get(scored, "reading");
    int is_batched = output->rank && !json_if(json_get(scored, "batched"), 'f').at;
    s->rows = is_batched ? (size_t)output->shape[0] : 1;
    s->width = fm_count(output) / s->rows;
    int is_line = s->width == 1;
    for (int axis = is_batched; axis < output->rank; axis++) is_line |= (size_t)output->shape[axis] == s->width;
    if (json_is(reading, "ranking") || json_is(reading, "classes") || output->dtype == FM_STRING) {
        take_first_classes(s);
        return json_is(reading, "ranking") || s->width == 1;
    }
    int is_numbers = json_is(reading, "numbers");
    if (!(is_line && s->width <= MAX_SCORES) && !(is_numbers && s->width <= MAX_VALUES)) return 0;
    if (!is_numbers || (is_line && are_shares(s))) {
        take_top_classes(s, json_is(reading, "logits") ? 0 : 0.5);
        return 1;
    }
    int is_float = output->dtype <= FM_FLOAT64;
    if (!is_float && s->width == 1) take_first_classes(s);
    else if (is_line) take_top_classes(s, 0.5);
    take_values(s);
    return 1;
}

enum { PACKED_NIL = 0xc0, PACKED_FALSE = 0xc2, PACKED_BYTES = 0xc4, PACKED_UNSIGNED = 0xcc, PACKED_LIST = 0x90 };
enum { PACKED_LONG_LIST = 0xdc, PACKED_MINUS_ONE = 0xff };

static void add_big_endian(bytes *b, uint64_t number, int size) {
    while (size--) add_byte(b, (unsigned)(number >> 8 * size & 0xff));
}

/* In MessagePack's shortest form. */
static void add_packed(bytes *b, uint64_t number) {
    int step = number > 0xffffffff ? 3 : number > 0xffff ? 2 : number > 0xff;
    if (number > 0x7f) add_byte(b, (unsigned)(PACKED_UNSIGNED + step));
    add_big_endian(b, number, 1 << step);
}

static void add_summary(bytes *b, const summary *s) {
    size_t size = s->values_taken * sizeof *s->values;
    add_byte(b, PACKED_LIST + 6);
    add_packed(b, s->rows);
    add_packed(b, s->width);
    add_byte(b, s->classes_taken < 16 ? PACKED_LIST + (unsigned)s->classes_taken : (unsigned)PACKED_LONG_LIST);
    if (s->classes_taken >= 16) add_big_endian(b, s->classes_taken, 2);
    for (size_t i = 0; i < s->classes_taken; i++) {
        if (s->classes[i] == NO_CLASS) add_byte(b, PACKED_MINUS_ONE);
        else add_packed(b, (uint64_t)s->classes[i]);
    }
    add_byte(b, (unsigned)(PACKED_BYTES + (size > 0xff)));
    add_big_endian(b, size, 1 + (size > 0xff));
    add(b, s->values, size);
    add_byte(b, (unsigned)(PACKED_FALSE + s->is_text));
    add_packed(b, s->class_count);
}

static uint64_t number_in(json object, const char *name) {
    uint64_t number;
    return json_unsigned(json_get(object, name), UINT64_MAX, &number) ? number : 0;
}

static void add_identity(bytes *b, answer *a) {
    json scored = json_get(json_get(a->issuer, "scored"), a->signature);
    summary s;
    memset(&s, 0, sizeof s);
    s.class_count = number_in(scored, "labels");
    for (size_t i = 0; i < a->shown.output_count; i++) {
        if (json_is(json_get(scored, "output"), a->shown.outputs[i].name)) s.output = &a->shown.outputs[i];
    }
    add_byte(b, PACKED_LIST + 7);
    add_packed(b, a->serial);
    add_packed(b, number_in(a->issuer, "device"));
    add_packed(b, number_in(a->issuer, "release"));
    /* It stands for all rows. */
    add_byte(b, PACKED_NIL);
    add_packed(b, number_in(scored, "labels"));
    add_packed(b, number_in(scored, "labels_check"));
    if (summarise(&s, scored)) add_summary(b, &s);
    else add_byte(b, PACKED_NIL);
}

static void write_base32(char *out, const unsigned char *data, size_t size) {
    for (size_t bit = 0; bit < 8 * size; bit += 5) {
        size_t at = bit / 8;
        unsigned pair = (unsigned)data[at] << 8 | (at + 1 < size ? data[at + 1] : 0u);
        *out++ = "abcdefghijklmnopqrstuvwxyz234567"[pair >> (11 - bit % 8) & 31];
    }
    *out = 0;
}

const char *fm_prediction_id(fm_result *result) {
    answer *a = answer_of(result);
    if (!a || !result->outputs) return NULL;
    if (a->id) return a->id;
    bytes plain = {NULL, 0, 0, 0};
    const char *model = json_text(json_get(a->issuer, "model"), &a->memory);
    if (!model) return NULL;
    add_text(&plain, model);
    add_byte(&plain, '-');
    add_decimal(&plain, (uint64_t)result->version);
    add_byte(&plain, '-');
    size_t prefix = plain.size;
    add_identity(&plain, a);
    add_big_endian(&plain, check_sum(plain.data, plain.size), 4);
    char *id = plain.failed ? NULL : (char *)arena_take(&a->memory, plain.size, 2);
    if (id) {
        memcpy(id, plain.data, prefix);
        write_base32(id + prefix, (const unsigned char *)plain.data + prefix, plain.size - prefix);
    }
    free(plain.data);
    return a->id = id;
}

/* ---- Lanes, and the buffers that they share ---- */

/* Ends the header with the call's inputs, each at its place. Returns how many of their bytes belong in the body. */
static size_t end_with_inputs(bytes *b, const call *c) {
    size_t body_size = 0;
    add_text_field(b, "signature", c->options.signature);
    add_key(b, "tensors");
    add_byte(b, '[');
    for (size_t i = 0; i < c->input_count; i++) {
        const fm_tensor *input = &c->inputs[i];
        const place *p = &c->places[i];
        add_text(b, i ? ",{\"dtype\":\"" : "{\"dtype\":\"");
        add_text(b, DTYPES[input->dtype].name);
        add_text(b, "\",\"shape\":[");
        for (int axis = 0; axis < input->rank; axis++) {
            if (axis) add_byte(b, ',');
            add_decimal(b, (uint64_t)input->shape[axis]);
        }
        add_byte(b, ']');
        add_number_field(b, "size", p->size);
        add_text_field(b, "name", input->name);
        if (p->where == IN_BUFFER) add_number_field(b, "buffer", p->buffer);
        if (p->where == IN_BODY) body_size += p->size;
        else add_number_field(b, "offset", p->offset);
        add_byte(b, '}');
    }
    add_byte(b, ']');
    end_header(b, body_size);
    return body_size;
}

static void add_body(bytes *b, const call *c) {
    for (size_t i = 0; i < c->input_count; i++) {
        const place *p = &c->places[i];
        if (p->where == IN_BODY && reserve(b, p->size)) {
            pack(&c->inputs[i], b->data + b->size, p->size);
            b->size += p->size;
        }
    }
}

static int send_message(fm_client *client, const lane *l, handle passed, double deadline) {
    bytes *b = &client->request;
    if (b->failed || b->size > MAX_MESSAGE) return 0;
    return send_bytes(l->end.connection, b->data, b->size, passed, deadline) == IO_DONE;
}

/* Gives the worker a buffer under this number. NULL only takes away the one that it had. It does not wait. */
static int share(fm_client *client, lane *l, size_t number, const buffer *given) {
    bytes *b = begin_header(client, "share");
    add_number_field(b, "buffer", number);
    end_header(b, 0);
    l->shared[number] = given;
    l->shared_at[number] = 0;
    return send_message(client, l, given ? given->passable : NO_HANDLE, 0);
}

void *fm_buffer_new(fm_client *client, size_t size) {
    if (!client) return NULL;
    if (size > MAX_BODY) {
        fail(client, FM_TOO_LARGE, "A buffer has at most %.0f bytes. Ask for several smaller ones.", (double)MAX_BODY);
        return NULL;
    }
    buffer *made = (buffer *)calloc(1, sizeof *made);
    if (made) made->passable = create_region(&made->memory, size + ALIGNMENT);
    if (!made || made->passable == NO_HANDLE) {
        free(made);
        fail(client, FM_NO_MEMORY, "This program has too little memory, or too many open files, for another buffer.");
        return NULL;
    }
    made->next = client->buffers;
    client->buffers = made;
    client->status = FM_OK;
    return made->memory.data;
}

void fm_buffer_free(fm_client *client, void *data) {
    if (!client) return;
    buffer **link = &client->buffers;
    while (*link && (*link)->memory.data != data) link = &(*link)->next;
    buffer *found = *link;
    if (!found) return;
    *link = found->next;
    leave_parent(client);
    /* Or the workers would keep its memory. */
    for (lane *l = client->lanes; l; l = l->next) {
        for (size_t number = 0; number < MAX_SHARED; number++) {
            if (l->shared[number] == found && !share(client, l, number, NULL)) close_lane(l);
        }
    }
    unmap(&found->memory);
    close_handle(&found->passable);
    free(found);
}

/* The one in which an input lies just as it is sent. A small input is quicker to copy. */
static const buffer *buffer_of(const fm_client *client, const fm_tensor *input, size_t size) {
    for (const buffer *each = client->buffers; each && size >= MAX_MESSAGE && is_packed(input); each = each->next) {
        uintptr_t offset = (uintptr_t)input->data - (uintptr_t)each->memory.data;
        if (offset < each->memory.size && size <= each->memory.size - offset) return each;
    }
    return NULL;
}

/* Sees that the worker has the buffers in which inputs lie. One for which it has no room is copied instead. */
static int place_in_buffers(const call *c, lane *l) {
    l->requests++;
    for (size_t i = 0; i < c->input_count; i++) {
        place *p = &c->places[i];
        const buffer *holder = buffer_of(c->client, &c->inputs[i], p->size);
        p->where = IN_BODY;
        if (!holder || !l->max_shared) continue;
        /* Its own number, or else the one that has been unused longest. */
        size_t number = 0;
        for (size_t other = 1; other < l->max_shared && l->shared[number] != holder; other++) {
            if (l->shared[other] == holder || l->shared_at[other] < l->shared_at[number]) number = other;
        }
        if (l->shared[number] != holder) {
            if (l->shared_at[number] == l->requests) continue;
            if (!share(c->client, l, number, holder)) return 0;
        }
        l->shared_at[number] = l->requests;
        p->where = IN_BUFFER;
        p->buffer = number;
        p->offset = (size_t)((const char *)c->inputs[i].data - holder->memory.data);
    }
    return 1;
}

/* Copies what was to go in the body to our region. */
static int place_in_region(const call *c, lane *l, handle *fresh) {
    size_t end = 0;
    for (place *p = c->places; p < c->places + c->input_count; p++) {
        if (p->where != IN_BODY) continue;
        p->where = IN_REGION;
        p->offset = end;
        end += round_up(p->size, ALIGNMENT) + ALIGNMENT;
    }
    if (!make_room(&l->end, end, fresh)) return 0;
    for (size_t i = 0; i < c->input_count; i++) {
        const place *p = &c->places[i];
        if (p->where == IN_REGION) pack(&c->inputs[i], l->end.own.data + p->offset, p->size);
    }
    return 1;
}

/* Returns whether the worker has been sent the request. */
static int send_on_lane(const call *c, lane *l) {
    fm_client *client = c->client;
    handle fresh = NO_HANDLE;
    if (!place_in_buffers(c, l)) return 0;
    size_t body_size = end_with_inputs(begin_header(client, "predict"), c);
    if (client->request.size + body_size > MAX_MESSAGE) {
        if (!place_in_region(c, l, &fresh)) return 0;
        end_with_inputs(begin_header(client, "predict"), c);
    }
    add_body(&client->request, c);
    int is_sent = send_message(client, l, fresh, c->deadline);
    close_handle(&fresh);
    return is_sent;
}

/* Returns whether that settles the call, whose status is then the client's. */
static int receive_on_lane(call *c, lane *l, answer *a) {
    fm_client *client = c->client;
    handle passed = NO_HANDLE;
    clear(&client->reply);
    if (!reserve(&client->reply, MAX_MESSAGE)) return 0;
    io outcome = receive_message(&l->end, &client->reply, &passed, c->deadline);
    if (outcome == IO_DONE && !find_workers_region(&l->end, passed)) outcome = IO_BROKEN;
    close_handle(&passed);
    if (outcome == IO_TIMED_OUT) {
        close_lane(l);
        timed_out(c);
        return 1;
    }
    if (outcome != IO_DONE || !split_reply(c)) return 0;
    l->serial++;
    json error = json_get(c->header, "error");
    /* A protocol error may be a worker with no descriptor left for our memory. The daemon can still answer. */
    int is_settled = error.at ? fail_as_told(client, error) != FM_PROTOCOL_ERROR : take_answer(a, c, l);
    shed_large_regions(&l->end);
    return is_settled;
}

/* The model's, which may be closed. NULL if memory has run out. */
static lane *lane_of(fm_client *client, const char *model) {
    lane **link = &client->lanes;
    for (int passed = 0; *link && strcmp((*link)->model, model); passed++) {
        if (passed == MAX_LANES - 1) free_lanes(link);
        else link = &(*link)->next;
    }
    lane *l = *link;
    if (l) {
        *link = l->next;
    } else {
        l = (lane *)calloc(1, sizeof *l);
        if (!l) return NULL;
        l->end.connection = NO_HANDLE;
        l->model = copy_of(model);
        if (!l->model) free_lanes(&l);
        if (!l) return NULL;
    }
    l->next = client->lanes;
    client->lanes = l;
    return l;
}

/* It stays closed if the daemon refuses, which is no failure. */
static fm_status open_lane(call *c, lane *l) {
    if (now() < l->refused_until) return FM_OK;
    bytes *b = begin_request(c, "lane", l->model, 0);
    add_number_field(b, "format", 1);
    end_header(b, 0);
    fm_status status = await_reply(c, &l->end.connection);
    if (status != FM_OK) {
        close_lane(l);
        return status;
    }
    json grant = json_get(c->header, "result");
    json issuer = json_if(json_get(grant, "issuer"), '{');
    l->version = json_natural(json_get(c->header, "version"));
    l->ticket = json_natural(json_get(grant, "lane"));
    l->max_request = number_in(grant, "max_request");
    l->max_shared = CAN_SHARE_BUFFERS ? least_of((size_t)number_in(grant, "buffers"), MAX_SHARED) : 0;
    l->serial = number_in(grant, "serial");
    clear(&l->issuer);
    if (issuer.at) add(&l->issuer, issuer.at, (size_t)(issuer.end - issuer.at));
    if (l->version < 0 || l->ticket < 0 || !l->issuer.size || !join_lane(&l->end, grant)) close_lane(l);
    if (l->end.connection == NO_HANDLE) l->refused_until = now() + REFUSAL_SECONDS;
    return FM_OK;
}

/* Returns whether that settles the call, whose status is then the client's. If not, `unanswered` may be set to the
 * ticket of a lane that took the request, so that the daemon can trace a crash to it. */
static int predict_on_lane(call *c, const char *model, answer *a, int64_t *unanswered) {
    lane *l = lane_of(c->client, model);
    /* An idle lane may have closed, so a request that it did not take gets one more. */
    for (int tries = 0; l && tries < 2; tries++) {
        if (l->end.connection == NO_HANDLE && open_lane(c, l) != FM_OK) return 1;
        if (l->end.connection == NO_HANDLE) return 0;
        int suits = c->input_size <= l->max_request && (!c->options.version || c->options.version == l->version);
        if (!suits && !has_news(l->end.connection)) return 0;
        int is_sent = suits && send_on_lane(c, l);
        if (is_sent && receive_on_lane(c, l, a)) return 1;
        close_lane(l);
        if (is_sent) {
            *unanswered = l->ticket;
            break;
        }
    }
    return 0;
}

/* ---- Predictions ---- */

/* Refuses what cannot be sent, before the daemon is asked for anything. */
static fm_status take_inputs(call *c, const fm_tensor *inputs, size_t count, fm_result *result) {
    fm_client *client = c->client;
    if (!answer_of(result)) return fail(client, FM_INVALID_INPUT, "The result must be one that fm_result_new gave.");
    if (!inputs || !count) return fail(client, FM_INVALID_INPUT, "There are no inputs. Give at least one.");
    clear(&client->places);
    for (size_t i = 0; i < count; i++) {
        const char *name = inputs[i].name ? inputs[i].name : "";
        uint64_t size = 0;
        const char *problem = measure(&inputs[i], &size);
        for (size_t earlier = 0; earlier < i; earlier++) {
            if (!strcmp(name, inputs[earlier].name ? inputs[earlier].name : "")) problem = "each needs its own name";
        }
        if (problem && !*name) return fail(client, FM_INVALID_INPUT, "The input cannot be sent: %s.", problem);
        if (problem) return fail(client, FM_INVALID_INPUT, "Input '%s' cannot be sent: %s.", name, problem);
        c->input_size += size;
        if (c->input_size > MAX_BODY)
            return fail(client, FM_TOO_LARGE, "The inputs hold over %.0f bytes. Send fewer rows.", (double)MAX_BODY);
        place in_body = {(size_t)size, IN_BODY, 0, 0};
        add(&client->places, &in_body, sizeof in_body);
    }
    c->inputs = inputs;
    c->input_count = count;
    c->places = (place *)(void *)client->places.data;
    return client->places.failed ? out_of_memory(client) : FM_OK;
}

/* Adds the inputs to the request that has been begun, and sends it to the daemon. */
static fm_status predict_on_socket(call *c, answer *a) {
    fm_client *client = c->client;
    for (size_t i = 0; i < c->input_count; i++) c->places[i].where = IN_BODY;
    end_with_inputs(&client->request, c);
    add_body(&client->request, c);
    fm_status status = ask(c);
    if (status == FM_OK && !take_answer(a, c, NULL))
        status = a->spare.failed ? out_of_memory(client) : malformed(client, "its tensors are not as described");
    clear(&client->request);
    clear(&client->reply);
    return client->status = status;
}

fm_status fm_predict(fm_client *client, const char *model, const fm_tensor *inputs, size_t input_count,
                     const fm_options *options, fm_result *result) {
    call c;
    int64_t unanswered = -1;
    fm_status status = begin(&c, client, model, options);
    if (status == FM_OK) status = take_inputs(&c, inputs, input_count, result);
    if (status != FM_OK) return end_prediction(result, status);
    if (predict_on_lane(&c, model, (answer *)result, &unanswered)) return end_prediction(result, client->status);
    bytes *b = begin_request(&c, "predict", model, c.options.version);
    if (unanswered >= 0) add_number_field(b, "lane", (uint64_t)unanswered);
    return end_prediction(result, predict_on_socket(&c, (answer *)result));
}

fm_status fm_predict_picture(fm_client *client, const char *model, const void *file, size_t size,
                             const fm_options *options, fm_result *result) {
    fm_bytes picture = {file, size};
    fm_tensor input = {NULL, FM_STRING, 1, {1}, &picture, 0};
    return fm_predict(client, model, &input, 1, options, result);
}

/* ---- Descriptions ---- */

typedef struct {
    fm_description shown;
    arena memory;
} description;

/* `labels` are by name. */
static const fm_spec *read_specs(json list, json labels, size_t *count, arena *memory) {
    json item, label;
    *count = json_length(list);
    fm_spec *specs = (fm_spec *)arena_take(memory, *count, sizeof *specs);
    list = json_if(list, '[');
    for (fm_spec *spec = specs; specs && json_next(&list, NULL, &item); spec++) {
        memset(spec, 0, sizeof *spec);
        spec->name = json_text(json_get(item, "name"), memory);
        if (!spec->name) return NULL;
        spec->dtype = dtype_named(json_get(item, "dtype"));
        spec->rank = read_shape(json_get(item, "shape"), spec->shape);
        spec->is_image = json_get(item, "image").at != NULL;
        json own = json_if(json_get(labels, spec->name), '[');
        const char **texts = (const char **)arena_take(memory, json_length(own), sizeof *texts);
        while (texts && json_next(&own, NULL, &label)) texts[spec->label_count++] = json_text(label, memory);
        spec->labels = texts;
    }
    return specs;
}

void fm_description_free(fm_description *shown) {
    description *d = (description *)shown;
    if (d) free_blocks(d->memory.latest);
    free(d);
}

/* That of the latest reply. NULL on failure. */
static description *take_description(const call *c) {
    json told = json_get(c->header, "result");
    json list = json_get(told, "signatures"), item;
    json other_labels = json_get(told, "other_labels");
    int64_t version = json_natural(json_get(told, "version"));
    size_t count = json_length(list);
    if (version < 0 || !count) {
        malformed(c->client, "it describes no model");
        return NULL;
    }
    description *d = (description *)calloc(1, sizeof *d);
    fm_signature *signatures = d ? (fm_signature *)arena_take(&d->memory, count, sizeof *signatures) : NULL;
    for (fm_signature *each = signatures; each && json_next(&list, NULL, &item); each++) {
        each->name = json_text(json_get(item, "name"), &d->memory);
        if (!each->name) break;
        json labels = each == signatures ? json_get(told, "labels") : json_get(other_labels, each->name);
        each->inputs = read_specs(json_get(item, "inputs"), NO_JSON, &each->input_count, &d->memory);
        each->outputs = read_specs(json_get(item, "outputs"), labels, &each->output_count, &d->memory);
        each->has_state = json_length(json_get(item, "state")) > 0;
    }
    if (d) {
        fm_description shown = {version, count, signatures, NULL};
        shown.json = arena_copy(&d->memory, told.at, (size_t)(told.end - told.at));
        d->shown = shown;
        if (!d->memory.failed) return d;
    }
    fm_description_free((fm_description *)d);
    out_of_memory(c->client);
    return NULL;
}

fm_description *fm_describe(fm_client *client, const char *model, const fm_options *options) {
    call c;
    if (begin(&c, client, model, options) != FM_OK) return NULL;
    end_header(begin_request(&c, "describe", model, c.options.version), 0);
    return ask(&c) == FM_OK ? (fm_description *)take_description(&c) : NULL;
}

/* ---- Streams. Each step says which was the last to be answered, so one that failed has not moved the state. ---- */

struct fm_stream {
    fm_client *client;
    char *model;
    /* The one that it was opened with, or 0. */
    int64_t version;
    long process;
    /* The stream lasts no longer than this connection does. Steps go on the client's, which a timeout closes. */
    handle holder;
    description *described;
    /* In the description's memory. */
    const char *id;
    uint64_t steps;
    uint64_t answered;
    int needs_opening;
};

static void let_go(fm_stream *stream) {
    if (stream->holder != NO_HANDLE && stream->process == process_id()) end_connection(stream->holder);
    close_handle(&stream->holder);
    fm_description_free((fm_description *)stream->described);
}

/* The daemon opens a new stream in the place of this one, so that a reset needs no room for two. */
static fm_status open_stream(call *c, fm_stream *stream) {
    fm_client *client = c->client;
    /* Even if no answer comes, the old state is not to be used again. */
    stream->needs_opening = 1;
    bytes *b = begin_request(c, "stream", stream->model, stream->version ? stream->version : c->options.version);
    add_text_field(b, "stream", stream->id);
    end_header(b, 0);
    description *described = ask(c) == FM_OK ? take_description(c) : NULL;
    if (!described) return client->status;
    const char *id = json_text(json_get(json_get(c->header, "result"), "stream"), &described->memory);
    if (!id || !*id) {
        fm_status status = id ? malformed(client, "it names no stream") : out_of_memory(client);
        fm_description_free(&described->shown);
        return status;
    }
    let_go(stream);
    stream->holder = client->connection;
    client->connection = NO_HANDLE;
    stream->described = described;
    stream->id = id;
    stream->answered = 0;
    stream->needs_opening = 0;
    return client->status = FM_OK;
}

static fm_status begin_on_stream(call *c, const fm_stream *stream, const fm_options *options) {
    if (!stream) return FM_INVALID_INPUT;
    fm_status status = begin(c, stream->client, stream->model, options);
    if (status != FM_OK || stream->process == stream->client->process) return status;
    return fail(stream->client, FM_INVALID_INPUT,
                "The stream belongs to the process that opened it. After a fork, open a new one.");
}

static fm_status step(call *c, fm_stream *stream, answer *a) {
    if (stream->needs_opening && open_stream(c, stream) != FM_OK) return c->client->status;
    int64_t version = stream->described->shown.version;
    if (c->options.version && c->options.version != version)
        return fail(c->client, FM_NOT_FOUND, "The stream is on version %.0f. To move it, reset it.", (double)version);
    bytes *b = begin_request(c, "predict", stream->model, 0);
    add_text_field(b, "stream", stream->id);
    add_number_field(b, "step", ++stream->steps);
    add_number_field(b, "after", stream->answered);
    fm_status status = predict_on_socket(c, a);
    if (status == FM_OK) stream->answered = stream->steps;
    stream->needs_opening = status == FM_STATE_LOST;
    return status;
}

fm_stream *fm_stream_open(fm_client *client, const char *model, const fm_options *options) {
    call c;
    if (begin(&c, client, model, options) != FM_OK) return NULL;
    fm_stream *stream = (fm_stream *)calloc(1, sizeof *stream);
    if (!stream) {
        out_of_memory(client);
        return NULL;
    }
    client->holders++;
    stream->client = client;
    stream->model = copy_of(model);
    stream->version = c.options.version;
    stream->process = client->process;
    stream->holder = NO_HANDLE;
    if ((stream->model ? open_stream(&c, stream) : out_of_memory(client)) == FM_OK) return stream;
    fm_stream_close(stream);
    return NULL;
}

fm_status fm_stream_predict(fm_stream *stream, const fm_tensor *inputs, size_t input_count, const fm_options *options,
                            fm_result *result) {
    call c;
    fm_status status = begin_on_stream(&c, stream, options);
    if (status == FM_OK) status = take_inputs(&c, inputs, input_count, result);
    if (status == FM_OK) status = step(&c, stream, (answer *)result);
    /* Until a step has been answered, there is nothing to lose. */
    if (status == FM_STATE_LOST && !stream->answered) status = step(&c, stream, (answer *)result);
    return end_prediction(result, status);
}

fm_status fm_stream_reset(fm_stream *stream, const fm_options *options) {
    call c;
    fm_status status = begin_on_stream(&c, stream, options);
    return status == FM_OK ? open_stream(&c, stream) : status;
}

const fm_description *fm_stream_description(const fm_stream *stream) {
    return stream ? &stream->described->shown : NULL;
}

void fm_stream_close(fm_stream *stream) {
    if (!stream) return;
    let_go(stream);
    fm_close(stream->client);
    free(stream->model);
    free(stream);
}

/* ---- Feedback ---- */

/* The truth is then added to the bytes that it returns. NULL on failure. */
static bytes *begin_feedback(call *c, fm_client *client, const char *id, const void *truth, const fm_options *options) {
    if (begin(c, client, id, options) != FM_OK) return NULL;
    if (!truth) {
        fail(client, FM_INVALID_INPUT, "The truth is NULL.");
        return NULL;
    }
    bytes *b = begin_header(client, "feedback");
    add_text(b, ",\"feedback\":[{\"id\":");
    add_string(b, id);
    add_key(b, "truth");
    return b;
}

static fm_status send_feedback(call *c, fm_receipt *receipt) {
    fm_client *client = c->client;
    add_text(&client->request, "}]");
    end_header(&client->request, 0);
    if (ask(c) != FM_OK) return client->status;
    json list = json_if(json_get(c->header, "result"), '['), told = NO_JSON;
    json_next(&list, NULL, &told);
    json status = json_get(told, "status");
    if (json_is(status, "refused")) return fail_as_told(client, told);
    if (!status.at) return malformed(client, "it has no receipt");
    if (receipt) {
        receipt->is_repeat = json_is(status, "repeated");
        receipt->version = json_natural(json_get(told, "version"));
        receipt->rows = json_natural(json_get(told, "rows"));
        receipt->correct = json_natural(json_get(told, "correct"));
        receipt->error = json_real(json_get(told, "error"));
    }
    return FM_OK;
}

fm_status fm_feedback_label(fm_client *client, const char *id, const char *label, const fm_options *options,
                            fm_receipt *receipt) {
    call c;
    bytes *b = begin_feedback(&c, client, id, label, options);
    if (!b) return fm_last_status(client);
    add_string(b, label);
    return send_feedback(&c, receipt);
}

fm_status fm_feedback_numbers(fm_client *client, const char *id, const double *numbers, size_t count,
                              const fm_options *options, fm_receipt *receipt) {
    call c;
    bytes *b = begin_feedback(&c, client, id, numbers, options);
    if (!b) return fm_last_status(client);
    add_byte(b, '[');
    for (size_t i = 0; i < count; i++) {
        if (!isfinite((float)numbers[i])) return fail(client, FM_INVALID_INPUT, "A truth must be finite numbers.");
        if (i) add_byte(b, ',');
        add_real(b, numbers[i]);
    }
    add_byte(b, ']');
    return send_feedback(&c, receipt);
}

fm_status fm_feedback_json(fm_client *client, const char *id, const char *truth, const fm_options *options,
                           fm_receipt *receipt) {
    call c;
    bytes *b = begin_feedback(&c, client, id, truth, options);
    if (!b) return fm_last_status(client);
    if (!json_parse(truth, strlen(truth)).at)
        return fail(client, FM_INVALID_INPUT, "The truth is not one JSON value. For a label, use fm_feedback_label.");
    add_text(b, truth);
    return send_feedback(&c, receipt);
}
