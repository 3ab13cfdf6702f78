// Threads that share out numbered tasks, for one caller at a time. Each has memory of its own to work in.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct Pool Pool;
typedef void Task(const void *job, int number, char *memory);

// The caller's thread counts as one. NULL if the others cannot be had.
Pool *pool_open(int threads);
void pool_close(Pool *pool);
int pool_threads(const Pool *pool);

// Gives the caller's thread, and each of the others, at least this much. False if memory is short.
bool pool_reserve(Pool *pool, size_t callers_bytes, size_t helpers_bytes);
// The caller's.
char *pool_memory(const Pool *pool);

// Returns when the tasks from 0 to below `count` are done.
void pool_run(Pool *pool, Task *task, const void *job, int count);
