/* A seed with a struct_ops, an arena's variable and a tagged context. */
#define SEC(name) __attribute__((section(name), used))

struct {
	int (*type)[33], (*map_flags)[1024], (*max_entries)[1];
} heap SEC(".maps");
long counter SEC(".addr_space.1") = 1;

__attribute__((noinline)) int next(void *ctx __attribute__((btf_decl_tag("arg:ctx"))))
{
	return counter++;
}

SEC("struct_ops") int start(void *ctx) { return next(ctx); }
SEC("?struct_ops.s/stop") static int stop(void *ctx) { return 0; }

struct widget_ops {
	int (*start)(void *), (*stop)(void *);
	unsigned flags, small : 3;
	char name[8];
};
struct widget_ops first SEC(".struct_ops.link") = { start, stop, 1, 0, "first" };
struct widget_ops second SEC("?.struct_ops") = { stop };
