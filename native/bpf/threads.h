/* Which threads are traced, and by what ids and names the reader knows them. */
#pragma once

#include "state.h"

struct id_search {
	struct pid *pid;
	u32 found;
};

static long try_level(u32 level, struct id_search *search)
{
	struct pid *pid = search->pid;
	struct upid *upid = (void *)&pid->numbers + level * bpf_core_type_size(struct upid);

	if (BPF_CORE_READ(upid, ns, ns.inum) != pid_namespace)
		return 0;
	search->found = BPF_CORE_READ(upid, nr);
	return 1;
}

/* The task's id in the tracer's namespace, or 0 if it has none there. */
static __always_inline u32 local_id(struct task_struct *task)
{
	struct pid *pid = BPF_CORE_READ(task, thread_pid);
	struct id_search search = {pid};

	bpf_loop(clamp(BPF_CORE_READ(pid, level), MAX_PID_NS_LEVEL) + 1, try_level, &search, 0);
	return search.found;
}

static __always_inline u32 role(u32 id)
{
	u32 *found = bpf_map_lookup_elem(&listed, &id);

	return found ? *found : 0;
}

/* Global, so that the verifier goes through it only once. */
__noinline int identify(void)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *thread = bpf_task_storage_get(&threads, task, NULL, 0);

	if (!thread)
		return 0;
	thread->tid = local_id(task);
	thread->pid = local_id(BPF_CORE_READ(task, group_leader));
	if (!thread->identified_as)
		thread->ignored = !thread->tid || task->flags & PF_KTHREAD ||
				  role(thread->pid) & IGNORED_PROCESS ||
				  (only_listed_threads && !(role(thread->tid) & CHOSEN_THREAD));
	thread->identified_as = task->pid;
	return 0;
}

/* The state of the current thread, or NULL if it is not traced. */
static __always_inline struct thread *traced_thread(struct task_struct *task)
{
	struct thread *thread = bpf_task_storage_get(&threads, task, NULL, CREATE_STORAGE);

	if (!thread) {
		lose();
		return NULL;
	}
	/* A thread that calls execve takes over its leader's id. */
	if (thread->identified_as != task->pid)
		identify();
	return thread->ignored ? NULL : thread;
}

static __noinline long send_thread(struct thread *thread, u64 first, u64 second)
{
	struct thread_record record = {{RECORD_THREAD, .thread = thread->identified_as},
				       thread->pid, thread->tid, thread->introduced_as};

	((u64 *)record.comm)[0] = first;
	((u64 *)record.comm)[1] = second;
	if (send(&record, sizeof(record)))
		return -1;
	thread->introduced_as = thread->identified_as;
	thread->comm[0] = first;
	thread->comm[1] = second;
	return 0;
}

/* See that the reader knows the thread's ids and name. Fails if the ring is full. */
static __always_inline long introduce(struct thread *thread, struct task_struct *task)
{
	u64 *comm = (u64 *)task->comm, first = comm[0], second = comm[1];

	if (thread->introduced_as == thread->identified_as && thread->comm[0] == first &&
	    thread->comm[1] == second)
		return 0;
	return send_thread(thread, first, second);
}
