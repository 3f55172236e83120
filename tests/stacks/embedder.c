/* Loads ./engine.so, a CPython, and at the end of its input runs code there from a new thread. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#define CALL(name, ...) ((long (*)())dlsym(engine, #name))(__VA_ARGS__)

static void *engine;

static void *worker(void *unused)
{
	long state = CALL(PyGILState_Ensure);

	CALL(PyRun_SimpleString, "import os\ndef plugin(): os.access('/scene/', 0)\nplugin()");
	CALL(PyGILState_Release, state);
	return NULL;
}

int main(void)
{
	pthread_t thread;
	pthread_key_t key;

	while (!pthread_key_create(&key, NULL) && key < 100)
		pthread_setspecific(key, &key);
	engine = dlopen("./engine.so", RTLD_NOW | RTLD_GLOBAL);
	CALL(Py_Initialize);
	CALL(PyEval_SaveThread);
	puts("ready");
	fflush(stdout);
	getchar();
	pthread_create(&thread, NULL, worker, NULL);
	return pthread_join(thread, NULL);
}
