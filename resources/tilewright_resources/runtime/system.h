/* The few things that the thread pool needs from POSIX or Windows, under one set of names. */
#ifndef TW_SYSTEM_H
#define TW_SYSTEM_H

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef struct { HANDLE handle; HMODULE module; } system_thread;
typedef struct { SRWLOCK lock; CONDITION_VARIABLE condition; } system_monitor;
#define SYSTEM_THREAD_RESULT DWORD WINAPI

static inline void monitor_init(system_monitor *m) { InitializeSRWLock(&m->lock); InitializeConditionVariable(&m->condition); }
static inline void monitor_enter(system_monitor *m) { AcquireSRWLockExclusive(&m->lock); }
static inline void monitor_leave(system_monitor *m) { ReleaseSRWLockExclusive(&m->lock); }
static inline void monitor_wait(system_monitor *m) { SleepConditionVariableSRW(&m->condition, &m->lock, INFINITE, 0); }
static inline void monitor_wake(system_monitor *m) { WakeAllConditionVariable(&m->condition); }
static inline void thread_yield(void) { SwitchToThread(); }
static inline long process_id(void) { return (long)GetCurrentProcessId(); }

/* No thread can end while Windows unloads a DLL, so each keeps its own code loaded. */
static inline int thread_start(system_thread *thread, LPTHREAD_START_ROUTINE body, void *argument) {
    if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, (LPCWSTR)(void *)body, &thread->module)) return 0;
    if (!(thread->handle = CreateThread(NULL, 0, body, argument, 0, NULL))) FreeLibrary(thread->module);
    return thread->handle != NULL;
}

static inline void thread_join(system_thread thread) {
    WaitForSingleObject(thread.handle, INFINITE);
    CloseHandle(thread.handle);
    FreeLibrary(thread.module);
}

static inline double monotonic_seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

typedef pthread_t system_thread;
typedef struct { pthread_mutex_t lock; pthread_cond_t condition; } system_monitor;
#define SYSTEM_THREAD_RESULT void *

static inline void monitor_init(system_monitor *m) { pthread_mutex_init(&m->lock, NULL); pthread_cond_init(&m->condition, NULL); }
static inline void monitor_enter(system_monitor *m) { pthread_mutex_lock(&m->lock); }
static inline void monitor_leave(system_monitor *m) { pthread_mutex_unlock(&m->lock); }
static inline void monitor_wait(system_monitor *m) { pthread_cond_wait(&m->condition, &m->lock); }
static inline void monitor_wake(system_monitor *m) { pthread_cond_broadcast(&m->condition); }
static inline void thread_join(system_thread thread) { pthread_join(thread, NULL); }
static inline void thread_yield(void) { sched_yield(); }
static inline long process_id(void) { return (long)getpid(); }

/* The new thread leaves the program's signals to the program's own threads, but still takes its own faults. */
static inline int thread_start(system_thread *thread, void *(*body)(void *), void *argument) {
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGPROF);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    int error = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error == 0;
}

static inline double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
    __asm__ volatile("yield");
#endif
}

#endif
