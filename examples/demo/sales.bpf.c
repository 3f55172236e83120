/* Add up, by item, the sales that shop.c makes. `make demo` runs this. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

/* bpfload fills this in, by member name, from the variables that the section names. */
struct sale {
	char item[16];
	int price;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 64);
	__type(key, char[16]);
	__type(value, long);
} takings SEC(".maps");

long total;

SEC("args=struct;exec=build/shop;sale=charge item=order->item:string price=order->price")
int on_sale(void *ctx, int err, struct sale *sale)
{
	long zero = 0, *sum;

	if (err)
		return 0;
	bpf_map_update_elem(&takings, sale->item, &zero, BPF_NOEXIST);
	sum = bpf_map_lookup_elem(&takings, sale->item);
	if (sum)
		*sum += sale->price;
	total += sale->price;
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
