/* It needs no interpreter's headers, as it serves every version. */
#include <string.h>

typedef struct _typeobject { long head[3]; const char *tp_name; } PyTypeObject;
typedef struct _object { long ob_refcnt; PyTypeObject *ob_type; } PyObject;

__attribute__((noipa)) void show(PyObject *o) {}
__attribute__((noipa)) PyObject *ask(PyObject *o) { return o; }

/* Shows NULL, and then copies of a list that are freed, of no type, and longer than their room. */
void damage(PyObject *list, int how)
{
	long copy[5];
	memcpy(copy, list, sizeof copy);
	switch (how) {
	case 1: copy[0] = 0; break;
	case 2: copy[0] = (long)list; break;
	case 3: copy[1] = (long)list; break;
	case 4: copy[2] = copy[4] + 1; break;
	}
	show(how ? (PyObject *)copy : NULL);
}
