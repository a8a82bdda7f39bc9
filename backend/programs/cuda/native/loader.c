/* Finds the Python function behind an exported call, and starts Python first if the program is not Python itself.
   EXECUTABLE, LIBPYTHON and NO_LIBPYTHON are defined before this. Python is reached by dlsym, so its headers are not needed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PYTHON(type, name, ...) ((type(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

static struct { void *(*find)(const char *, int); int has_ended; } python;  /* which entry.py writes */
static int is_embedded, has_failed;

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
    is_embedded = 1;
}

static void attach(void) {
    char code[512];
    snprintf(code, sizeof code,
             "exec('''try: from lanewise.backend.programs.cuda.entry import attach; attach(%p, %d)\\n"
             "except Exception as error: import sys; "
             "print(f\"lanewise: {sys.executable} has no simulated card: {error}\", file=sys.stderr)''', {})",
             (void *)&python, is_embedded);
    int state = PYTHON(int, PyGILState_Ensure, void)();
    PYTHON(int, PyRun_SimpleString, const char *)(code);
    PYTHON(void, PyGILState_Release, int)(state);
    has_failed = !python.find;
}

/* Returns 0 once `*function` can be called, or else the code for a runtime that is unloading, or for no device. */
int lanewise_find(void **function, const char *name, int release) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (python.has_ended) return 4;
    if (*function) return 0;
    pthread_once(&once, start_python);
    if (!python.find && !has_failed) attach();
    if (python.find) *function = python.find(name, release);
    return *function ? 0 : 100;
}
