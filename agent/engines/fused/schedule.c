// Cuts a block's work into pieces that stay in a core's cache, and shares them among the threads.
//
// A large picture is cut into strips of rows, and a thread takes a strip through every layer. The rows that two strips
// both need are expanded twice. In a small picture that would be many of them, so there the threads share out the
// panels of channels instead, and all finish the depthwise layer before any starts on the last.
//
// Where a layer's last vector overlaps the panel before it, two threads write those channels with no lock. That is safe
// because each ends by writing the same values, and nothing reads them until both have finished.
#include <string.h>

#include "rows.h"

enum { MOST_TAPS = 5 };
// For what passes between the layers of one strip.
enum { STRIP_BYTES = 448 << 10 };
// A strip for each thread is worth it from this many rows.
enum { FEWEST_ROWS = 12 };

// What a layer does to a picture.
typedef struct {
  Sides in, out;
  // Padding.
  int top, left;
  // Pixels in a row that is padded on both sides.
  int padded_width;
} Geometry;

// Some rows of one picture's output.
typedef struct {
  const char *input;
  char *output;
  int first, end;
  // What the first convolution reads for its output row `first_read`.
  Windows windows;
  int first_read;
  // The depthwise layer's output, from row `first`.
  char *filtered;
} Strip;

typedef struct {
  const Block *block;
  // Of the convolution that reads the input, if there is one, and of the depthwise layer.
  Geometry opening, depthwise;
  Sides in, out;
  const char *input;
  char *output;
  // Into how many each picture is cut.
  int strips;
  // Each thread's memory has a ring of padded rows for the depthwise layer, then a strip's output of that layer, and
  // then the strip's padded input.
  size_t ring_cells, filtered_at, staged_at;
  // Where threads share a picture: that, and into how many runs of rows its last layer is cut.
  Strip shared;
  int parts;
  // How far ahead a thread's next panel is likely to be, since threads that share a picture take them in turn.
  int panel_step;
} Job;

static int smaller(int a, int b) { return a < b ? a : b; }
static int larger(int a, int b) { return a > b ? a : b; }
static size_t aligned(size_t bytes) { return (bytes + 63) / 64 * 64; }

static int side_after(const Layer *layer, int side) {
  int starts = layer->is_padded ? side : side - layer->taps + 1;
  return starts > 0 ? divide_up(starts, layer->stride) : 0;
}

static Geometry geometry_of(const Layer *layer, Sides in) {
  Sides out = {side_after(layer, in.height), side_after(layer, in.width)};
  Sides spanned = {(out.height - 1) * layer->stride + layer->taps, (out.width - 1) * layer->stride + layer->taps};
  return (Geometry){
      .in = in,
      .out = out,
      .top = larger(spanned.height - in.height, 0) / 2,
      .left = larger(spanned.width - in.width, 0) / 2,
      .padded_width = larger(spanned.width, in.width),
  };
}

// The convolution that reads the block's input. NULL if the depthwise layer does.
static const Layer *opening_layer(const Block *block) {
  if (block->has_expand) return &block->expand;
  return block->has_depthwise ? NULL : &block->project;
}

static Job job_for(const Block *block, Sides in) {
  Job job = {.block = block, .in = in, .out = in, .panel_step = 1};
  if (opening_layer(block)) {
    job.opening = geometry_of(opening_layer(block), in);
    job.out = job.opening.out;
  }
  if (block->has_depthwise) {
    job.depthwise = geometry_of(&block->depthwise, job.out);
    job.out = job.depthwise.out;
  }
  return job;
}

Sides block_sides(const Block *block, Sides in) { return job_for(block, in).out; }

// Sizes.

static size_t bytes_in(const Job *job, int channels) { return (size_t)channels * value_bytes(job->block->is_int8); }

static size_t input_pixel(const Job *job) { return bytes_in(job, channels_into(job->block)); }
static size_t input_line(const Job *job) { return job->in.width * input_pixel(job); }
static size_t output_line(const Job *job) { return job->out.width * bytes_in(job, job->block->project.channels_out); }

static size_t filtered_line(const Job *job) {
  return job->block->has_depthwise ? job->out.width * bytes_in(job, job->block->depthwise.channels_out) : 0;
}

// The opening convolution reads a copy of the input if that needs padding, or is int8.
static bool is_staged(const Block *block) {
  const Layer *layer = opening_layer(block);
  return layer && (layer->taps > 1 || block->is_int8);
}

static size_t staged_bytes(const Job *job, int rows) {
  const Block *block = job->block;
  if (!is_staged(block)) return 0;
  if (block->has_depthwise) rows = (rows - 1) * block->depthwise.stride + block->depthwise.taps;
  rows = (rows - 1) * opening_layer(block)->stride + opening_layer(block)->taps;
  return (size_t)rows * job->opening.padded_width * input_pixel(job);
}

// Returns how much each thread needs, for strips of up to this many rows.
static size_t lay_out_memory(Job *job, int rows) {
  const Layer *depthwise = &job->block->depthwise;
  // `depthwise_row` reads and writes up to a tile past the end of a row.
  job->ring_cells = job->depthwise.padded_width + TILE * depthwise->stride;
  job->filtered_at = aligned(depthwise->taps * job->ring_cells * sizeof(Cell));
  size_t spare = TILE * bytes_in(job, depthwise->channels_out);
  job->staged_at = job->filtered_at + aligned(rows * filtered_line(job) + spare);
  // A convolution reads whole words.
  return job->staged_at + staged_bytes(job, rows) + 4;
}

// The steps of a strip.

static void copy_with_offset(char *restrict to, const char *restrict from, size_t bytes) {
  size_t at = 0;
  for (; at + sizeof(Vector) <= bytes; at += sizeof(Vector)) {
    store(to + at, (Vector)((Integers)load(from + at) ^ (int32_t)(INT8_OFFSET * 0x01010101u)));
  }
  for (; at < bytes; at++) to[at] = from[at] ^ INT8_OFFSET;
}

// Finds what the opening convolution reads for its output rows from `first` to `end`.
static Windows stage(const Job *job, const char *input, int first, int end, char *memory) {
  const Layer *layer = opening_layer(job->block);
  const Geometry *shape = &job->opening;
  size_t pixel = input_pixel(job), line = input_line(job);
  if (!is_staged(job->block)) {
    return (Windows){.at = input + first * layer->stride * line, .step = layer->stride * pixel, .line = line};
  }
  bool is_int8 = job->block->is_int8;
  int zero = is_int8 ? layer->zero_in + INT8_OFFSET : 0;
  size_t padded_line = shape->padded_width * pixel, left = shape->left * pixel;
  char *to = memory;
  for (int row = first * layer->stride; row < (end - 1) * layer->stride + layer->taps; row++, to += padded_line) {
    int y = row - shape->top;
    if (y < 0 || y >= shape->in.height) {
      memset(to, zero, padded_line);
      continue;
    }
    memset(to, zero, left);
    if (is_int8) {
      copy_with_offset(to + left, input + y * line, line);
    } else {
      memcpy(to + left, input + y * line, line);
    }
    memset(to + left + line, zero, padded_line - left - line);
  }
  return (Windows){.at = memory, .step = layer->stride * pixel, .line = padded_line};
}

static Strip begin_strip(const Job *job, int picture, int first, int end, char *memory) {
  const Block *block = job->block;
  Strip strip = {
      .input = job->input + (size_t)picture * job->in.height * input_line(job),
      .output = job->output + (size_t)picture * job->out.height * output_line(job),
      .first = first,
      .end = end,
      .filtered = memory + job->filtered_at,
  };
  if (!opening_layer(block)) return strip;
  if (block->has_depthwise) {
    const Layer *layer = &block->depthwise;
    first = larger(first * layer->stride - job->depthwise.top, 0);
    end = smaller((end - 1) * layer->stride + layer->taps - job->depthwise.top, job->depthwise.in.height);
  }
  strip.windows = stage(job, strip.input, first, end, memory + job->staged_at);
  strip.first_read = first;
  return strip;
}

static Windows opening_windows(const Job *job, const Strip *strip, int y) {
  Windows windows = strip->windows;
  windows.at += (y - strip->first_read) * opening_layer(job->block)->stride * windows.line;
  return windows;
}

// A panel's first row would wait for its weights to come from memory. So each row of the one before asks for a
// quarter of them.
static Windows looking_ahead(const Job *job, const Layer *layer, int panel, int y, Windows windows) {
  size_t panel_bytes = layer->taps * words_of(layer, job->block->is_int8) * sizeof(Cell);
  size_t next_panel = (panel + job->panel_step) * panel_bytes;
  windows.soon = (uintptr_t)layer->weights + next_panel + y % 4 * panel_bytes / 4;
  return windows;
}

// Row `y` of the depthwise layer's input, which may be one of padding.
static void fill_row(const Job *job, const Strip *strip, int panel, int y, Cell *to) {
  int width = job->depthwise.in.width;
  if (y < 0 || y >= job->depthwise.in.height) {
    memset(to, 0, width * sizeof(Cell));
  } else if (job->block->has_expand) {
    Windows windows = looking_ahead(job, &job->block->expand, panel, y, opening_windows(job, strip, y));
    expand_row(job->block, panel, windows, width, to);
  } else {
    widen_row(job->block, panel, strip->input + y * input_line(job), width, to);
  }
}

static void filter_panel(const Job *job, const Strip *strip, int panel, Cell *ring) {
  const Geometry *shape = &job->depthwise;
  int taps = job->block->depthwise.taps, stride = job->block->depthwise.stride;
  // From the top of the window down. As that moves, the oldest row is filled again and becomes the last.
  Cell *rows[MOST_TAPS] = {0};
  for (int tap = 0; tap < taps; tap++) {
    rows[tap] = ring + tap * job->ring_cells;
    for (int x = 0; x < shape->left; x++) memset(rows[tap][x], 0, sizeof(Cell));
    for (int x = shape->left + shape->in.width; x < shape->padded_width; x++) memset(rows[tap][x], 0, sizeof(Cell));
  }
  // The row to fill next, counted from the top of the padding.
  int next = strip->first * stride;
  for (int y = strip->first; y < strip->end; y++) {
    for (; next < y * stride + taps; next++) {
      Cell *oldest = rows[0];
      UNROLLED for (int tap = 1; tap < MOST_TAPS; tap++) rows[tap - 1] = rows[tap];
      rows[taps - 1] = oldest;
      fill_row(job, strip, panel, next - shape->top, oldest + shape->left);
    }
    depthwise_row(job->block, panel, rows, job->out.width, strip->filtered + (y - strip->first) * filtered_line(job));
  }
}

static Windows filtered_windows(const Job *job, const Strip *strip, int y) {
  const char *row = strip->filtered + (y - strip->first) * filtered_line(job);
  return (Windows){.at = row, .step = bytes_in(job, job->block->project.channels_in)};
}

static void project_panel(const Job *job, const Strip *strip, int panel, int first, int end) {
  const Block *block = job->block;
  for (int y = first; y < end; y++) {
    Windows windows = block->has_depthwise ? filtered_windows(job, strip, y) : opening_windows(job, strip, y);
    windows = looking_ahead(job, &block->project, panel, y, windows);
    size_t place = y * output_line(job);
    project_row(block, panel, windows, job->out.width, strip->input + place, strip->output + place);
  }
}

// The tasks.

static int part_of(int total, int part, int parts) { return (int64_t)total * part / parts; }

static void run_strip(const void *argument, int task, char *memory) {
  const Job *job = argument;
  int number = task % job->strips, rows = job->out.height;
  int first = part_of(rows, number, job->strips), end = part_of(rows, number + 1, job->strips);
  Strip strip = begin_strip(job, task / job->strips, first, end, memory);
  for (int panel = 0; panel < panels_of(&job->block->depthwise); panel++) {
    filter_panel(job, &strip, panel, (Cell *)memory);
  }
  for (int panel = 0; panel < panels_of(&job->block->project); panel++) project_panel(job, &strip, panel, first, end);
}

static void filter_shared(const void *argument, int panel, char *memory) {
  const Job *job = argument;
  filter_panel(job, &job->shared, panel, (Cell *)memory);
}

static void project_shared(const void *argument, int task, char *memory) {
  (void)memory;
  const Job *job = argument;
  int part = task % job->parts, rows = job->out.height;
  int first = part_of(rows, part, job->parts), end = part_of(rows, part + 1, job->parts);
  project_panel(job, &job->shared, task / job->parts, first, end);
}

static bool run_strips(Job *job, int pictures, Pool *pool) {
  int rows = job->out.height;
  size_t needed = 1 + (rows * filtered_line(job) + staged_bytes(job, rows)) / STRIP_BYTES;
  job->strips = needed < (size_t)rows ? (int)needed : rows;
  // A few more, if that gives every thread the same number.
  while ((int64_t)job->strips * pictures % pool_threads(pool) && job->strips < rows / 2) job->strips++;
  size_t bytes = lay_out_memory(job, divide_up(rows, job->strips));
  if (!pool_reserve(pool, bytes, bytes)) return false;
  pool_run(pool, run_strip, job, pictures * job->strips);
  return true;
}

static bool run_shared(Job *job, int pictures, Pool *pool) {
  int panels = panels_of(&job->block->project), threads = pool_threads(pool);
  size_t bytes = lay_out_memory(job, job->out.height);
  // The picture's one strip is in the caller's memory, so the others need only a ring.
  if (!pool_reserve(pool, bytes, job->filtered_at)) return false;
  // With few panels, some threads would wait long for the last of them.
  job->parts = panels < 4 * threads ? threads : 1;
  for (int picture = 0; picture < pictures; picture++) {
    job->shared = begin_strip(job, picture, 0, job->out.height, pool_memory(pool));
    job->panel_step = threads;
    pool_run(pool, filter_shared, job, panels_of(&job->block->depthwise));
    job->panel_step = threads / job->parts;
    pool_run(pool, project_shared, job, panels * job->parts);
  }
  return true;
}

bool block_run(const Block *block, const void *input, void *output, int pictures, Sides in, Pool *pool) {
  Job job = job_for(block, in);
  job.input = input;
  job.output = output;
  int threads = pool_threads(pool);
  bool is_small = pictures < threads && job.out.height < FEWEST_ROWS * threads;
  return is_small ? run_shared(&job, pictures, pool) : run_strips(&job, pictures, pool);
}
