// Prints what each probe must see of containers of nodes, in JSON, by way of their iterators.
#include <cstdio>
#include <list>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>

#ifdef __clang__
#define KEPT __attribute__((noinline, used))
#else
#define KEPT __attribute__((noipa))
#endif
#define USE(x) asm volatile("" ::"r"(&x) : "memory")
using namespace std;

struct alignas(32) Wide { long n; };

void put(long n) { printf("%ld", n); }
void put(const Wide &wide) { printf("{\"n\":%ld}", wide.n); }
void put(const string &text) { printf("\"%s\"", text.c_str()); }
template <class K, class V> void put(const pair<K, V> &both);
template <class C, class = typename C::iterator> void put(const C &items)
{
	int shown = 0;
	putchar('[');
	for (auto &item : items)
		if (shown < 32) printf(shown++ ? "," : ""), put(item);
	putchar(']');
}
template <class K, class V> void put(const pair<K, V> &both)
{
	printf("{\"first\":"), put(both.first), printf(",\"second\":"), put(both.second), putchar('}');
}
template <class... T> void expect(const char *probe, const T &...values)
{
	printf("[\"%s\"", probe), ((putchar(','), put(values)), ...), puts("]");
}

KEPT void sorted(const set<int> &s, const multiset<short> &m) { USE(s); USE(m); }
KEPT void keyed(const map<string, long> &m, const multimap<int, list<int>> &n) { USE(m); USE(n); }
KEPT void hashed(const unordered_map<long, string> &m, const unordered_set<int> &s) { USE(m); USE(s); }
KEPT void chained(const list<string> &l, const list<Wide> &w) { USE(l); USE(w); }
KEPT void empties(set<int> s) { s.clear(); USE(s); }
KEPT void damaged(const set<int> &s) { USE(s); }

int main()
{
	unsigned seed = 1;
	for (int round = 0; round < 300; round++) {
		set<int> s;
		multiset<short> m;
		for (int n = round < 280 ? round % 70 : 5000; n > 0; n--) {
			seed = seed * 1103515245 + 12345;
			s.insert(round % 3 == 0 ? n : round % 3 == 1 ? -n : seed >> 16);
			m.insert(seed >> 28);
			if (round % 4 == 0 && seed >> 30 == 0) s.erase(s.begin());
		}
		sorted(s, m);
		expect("sorted s m len(s) (!s)", s, m, long(s.size()), long(s.empty()));
	}

	map<string, long> m{{"b", -2}, {"a text that lies on the heap", 1}, {"c", 3}};
	multimap<int, list<int>> n{{2, {}}, {1, {5, 6}}, {1, {7}}};
	keyed(m, n);
	expect("keyed m n", m, n);

	unordered_map<long, string> names{{1, "one"}, {-2, "minus two"}, {1L << 40, ""}};
	unordered_set<int> many;
	for (int i = 0; i < 100; i++) many.insert(i * 37);
	hashed(names, many);
	expect("hashed m s", names, many);

	list<string> l{"x", "y", "z"};
	list<Wide> w{{1}, {2}};
	chained(l, w);
	expect("chained l w", l, w);

	set<int> s{3, 1, 2};
	empties(s);
	expect("empties%return s", s);

	// One node's links all lead to itself, whichever library has laid them out.
	auto &broken = *new set<int>{1, 2, 3, 4, 5, 6, 7};
	auto second = ++broken.begin();
	void **node = *(void ***)&second;
	node[0] = node[1] = node[2] = node[3] = node;
	damaged(broken);
	puts("[\"damaged s\",null]");
}
