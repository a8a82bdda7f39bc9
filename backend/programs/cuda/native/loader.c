/* Finds the Python function behind an exported call, and starts Python first if the program is not Python itself.
   EXECUTABLE, LIBPYTHON and NO_LIBPYTHON are defined before this. Python is reached by dlsym, so its headers are not needed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PYTHON(type, name, ...) ((type(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

static void *(*find)(const char *, int);  /* which entry.py sets */
static int (*is_running)(void);
static int has_failed;
static pid_t starter;  /* the process in which this started Python, if it did */

static void run(const char *code) {
    int state = PYTHON(int, PyGILState_Ensure, void)();
    PYTHON(int, PyRun_SimpleString, const char *)(code);
    PYTHON(void, PyGILState_Release, int)(state);
}

/* Python is never finalised, since the program's destructors and other threads may still call CUDA. */
static void end_python(void) {
    if (getpid() == starter) run("import atexit; atexit._run_exitfuncs()");
}

/* For the same reason, LLVM's static objects are never destroyed. */
int __cxa_atexit(void (*destructor)(void *), void *object, void *library) {
    static int (*next)(void (*)(void *), void *, void *);
    Dl_info found;
    if (starter && dladdr(library, &found) && strstr(found.dli_fname, "libllvmlite")) return 0;
    if (!next) next = dlsym(RTLD_NEXT, "__cxa_atexit");
    return next(destructor, object, library);
}

static void start_python(void) {
    if (dlsym(RTLD_DEFAULT, "Py_IsInitialized") && PYTHON(int, Py_IsInitialized, void)()) return;
    if (!LIBPYTHON[0] || !dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL)) {
        fprintf(stderr, "lanewise: %s\n", LIBPYTHON[0] ? dlerror() : NO_LIBPYTHON);
        has_failed = 1;
        return;
    }
    char *locale = strdup(setlocale(LC_CTYPE, NULL));
    PYTHON(void, Py_SetProgramName, const wchar_t *)(EXECUTABLE);
    PYTHON(void, Py_InitializeEx, int)(0);
    PYTHON(void *, PyEval_SaveThread, void)();
    setlocale(LC_CTYPE, locale);
    free(locale);
    starter = getpid();
    atexit(end_python);
}

static void attach(void) {
    char code[512];
    snprintf(code, sizeof code,
             "exec('''try: from lanewise.backend.programs.cuda.entry import attach; attach(%p, %d)\\n"
             "except Exception as error: import sys; "
             "print(f\"lanewise: {sys.executable} has no simulated card: {error}\", file=sys.stderr)''', {})",
             (void *)&find, starter != 0);
    run(code);
    is_running = PYTHON(int, Py_IsInitialized, void);
    has_failed = !find;
}

/* Says whether `*function` can be called. If not, `*code` is what the call returns: that there is no device, or, once
   Python has ended, success. Only destructors run then, and some abort at any error. */
int lanewise_find(void **function, const char *name, int release, int *code) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *code = 0;
    if (is_running && !is_running()) return 0;
    if (*function) return 1;
    *code = 100;
    pthread_once(&once, start_python);
    if (!find && !has_failed) attach();
    if (find) *function = find(name, release);
    return *function != NULL;
}
