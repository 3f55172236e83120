// Prints what each probe must see, in JSON, by way of the containers' own public interfaces.
#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_set>
#include <variant>
#include <vector>

#ifdef __clang__
#define KEPT __attribute__((noinline, used))
#else
#define KEPT __attribute__((noipa))
#endif
using namespace std;

struct Item { int id; string name; vector<short> sizes; };
struct Base { long serial; virtual ~Base() {} };
struct Left : virtual Base { int left; };
struct Right : virtual Base { int right; };
struct Both : Left, Right { char pad[40]; };
struct Tree { int value; vector<Tree> children; };
struct Small { int a; long b; Small(int n) : a(n), b(-n) {} };
struct Owner { long n; Owner(long v) : n(v) {} ~Owner() { asm volatile("" ::"r"(this)); } };
struct Pinned { long n; Pinned &operator=(Pinned &&other) { n = other.n; return *this; } };
struct Buffered { char buffer[3000]; vector<string> names; };
namespace newer { struct Small { long b; Small(const ::Small &old) : b(old.b) {} }; }
using Choice = variant<monostate, int, string, vector<int>>;

void put(long n) { printf("%ld", n); }
void put(int n) { put(long(n)); }
void put(short n) { put(long(n)); }
void put(size_t n) { put(long(n)); }
void put(unsigned char n) { put(long(n)); }
void put(char n) { put(long(n)); }
void put(bool b) { printf(b ? "true" : "false"); }
void put(double d) { printf("%f", d); }
void put(nullptr_t) { printf("null"); }
void put(monostate) { printf("\"monostate\""); }
template <class C> void put(basic_string_view<C> text)
{
	putchar('"');
	for (C c : text) printf("\\u%04x", unsigned(c));
	putchar('"');
}
template <class C> void put(const basic_string<C> &text) { put(basic_string_view<C>(text)); }
void put(const char *text) { put(string_view(text)); }
void put(const Item &item);
template <class T> void put(const optional<T> &o);
template <class T> void put(const vector<T> &v);
template <class T> void put(span<T> items)
{
	const char *mark = "";
	putchar('[');
	for (auto &item : items) printf("%s", mark), put(item), mark = ",";
	putchar(']');
}
template <class T> void put(const vector<T> &v) { put(span<const T>(v)); }
template <class T> void put(const optional<T> &o) { o ? put(*o) : put("nullopt"); }
void put(const Choice &c) { visit([](auto &held) { put(held); }, c); }
void put(const Item &item)
{
	printf("{\"id\":%d,\"name\":", item.id), put(item.name);
	printf(",\"sizes\":"), put(item.sizes), putchar('}');
}
struct Json { const char *text; };
void put(Json json) { printf("%s", json.text); }

template <class... T> void expect(const char *definition, const T &...values)
{
	putchar('['), put(definition);
	((putchar(','), put(values)), ...);
	puts("]");
}

#define USE(x) asm volatile("" ::"r"(&x) : "memory")
KEPT void texts(const string &s, string_view view, const wstring &wide) { USE(s); asm volatile("" ::"r"(view.data()), "r"(view.size())); USE(wide); }
KEPT void lists(const vector<int> &v, const vector<string> &names, int at) { USE(v); USE(names); asm volatile("" ::"r"(at)); }
KEPT void nested(const vector<Item> &items, const vector<vector<long>> &grid) { USE(items); USE(grid); }
KEPT void others(const vector<bool> &bits, const array<char, 3> &three, const array<string, 2> &two,
		 const span<const int> &some, const span<const int, 2> &fixed) { USE(bits); USE(three); USE(two); USE(some); USE(fixed); }
KEPT void maybe(const optional<int> &n, const optional<string> &s, const optional<Item> &item) { USE(n); USE(s); USE(item); }
KEPT void either(const optional<int> &a, const optional<int> &b) { USE(a); USE(b); }
KEPT void choice(const Choice &c) { USE(c); }
KEPT void groups(const pair<int, string> &p, const tuple<long, string, tuple<int, bool>> &t) { USE(p); USE(t); }
KEPT void owners(const unique_ptr<Item> &u, const shared_ptr<Item> &s, const unique_ptr<int[]> &many,
		 const atomic<long> &n, const atomic<bool> &flag) { USE(u); USE(s); USE(many); USE(n); USE(flag); }
KEPT void nodes(const map<int, string> &m, const unordered_set<int> &u, const list<int> &l) { USE(m); USE(u); USE(l); }
KEPT void virtuals(Right *right) { USE(*right); }
KEPT void tree(const Tree &t) { USE(t); }
KEPT void damaged(const string &s, const vector<int> &v, const optional<int> &o, const Choice &c) { USE(s); USE(v); USE(o); USE(c); }
string kept;
KEPT void takes(string s, vector<int> v) { kept = std::move(s); s = "changed"; v.assign(9, -1); }
KEPT void drops(unique_ptr<Item> u, shared_ptr<Item> s) { u->id = s->id = 0; u.reset(); s.reset(); }
KEPT void roomy(const Buffered &b, array<string_view, 2> views) { USE(b); USE(views); }
KEPT void late(long, long, long, long, long, long, Owner o, string s)
{
	USE(s);
	USE(o);
	USE(s);
}

KEPT string make_string(int n) { return string(n, 'x'); }
KEPT vector<long> make_vector(long n) { return {n, n + 1}; }
KEPT string_view make_view(const string &s) { return string_view(s).substr(1); }
KEPT optional<int> make_optional(int n) { return n ? optional<int>(n) : nullopt; }
KEPT optional<string> make_optional_text(int n) { return n ? optional<string>("some") : nullopt; }
KEPT pair<int, long> make_two(int n) { return {n, -n}; }
KEPT tuple<int, int> make_tuple_of(int n) { return {n, 2 * n}; }
KEPT variant<int, long> make_variant(int n) { if (n) return n; return -5L; }
KEPT array<int, 3> make_array(int n) { return {n, 2, 3}; }
KEPT span<const int> make_span(const vector<int> &v) { return span<const int>(v).first(2); }
KEPT unique_ptr<Item> make_owner(int n) { return make_unique<Item>(Item{n, "owned", {}}); }
KEPT shared_ptr<Item> make_sharer(int n) { return make_shared<Item>(Item{n, "shared", {}}); }
KEPT Small make_small(int n) { return n; }
KEPT newer::Small make_newer(int n) { return Small(n); }
KEPT Owner make_owned(long n) { return n; }
KEPT Pinned make_pinned(long n) { return {n}; }

void results(int n)
{
	string text = "a view";
	vector<int> three{n, 8, 9};
	expect("make_string%return $retval", make_string(20 * n));
	expect("make_vector%return $retval", make_vector(n));
	expect("make_view%return $retval", make_view(text));
	expect("make_optional%return $retval", make_optional(n));
	expect("make_optional_text%return $retval", make_optional_text(n));
	auto two = make_two(n);
	expect("make_two%return $retval.first $retval.second", two.first, two.second);
	auto [a, b] = make_tuple_of(n);
	expect("make_tuple_of%return $retval", vector<int>{a, b});
	visit([](auto held) { expect("make_variant%return $retval", held); }, make_variant(n));
	auto fixed = make_array(n);
	expect("make_array%return $retval", span<int>(fixed));
	expect("make_span%return $retval", make_span(three));
	expect("make_owner%return $retval->id $retval->name", make_owner(n)->id, "owned");
	expect("make_sharer%return $retval->id $retval->name", make_sharer(n)->id, "shared");
	expect("make_small%return $retval.b", make_small(n).b);
	expect("make_newer%return $retval.b n", make_newer(n).b, n);
	expect("make_owned%return $retval.n", make_owned(n).n);
	expect("make_pinned%return $retval.n n", make_pinned(n).n, n);
}

int main(int count, char **)
{
	for (string s : {string(), string("short"), string("a\0b", 3), string(15, 'f'), string(22, 'g'), string(200, 'h')}) {
		string_view view = string_view(s).substr(s.size() / 2);
		wstring wide = L"\u03bb" + wstring(s.size() / 5, L'w');
		texts(s, view, wide);
		expect("texts s view wide len(s) len(wide) (s==\"short\") (view~\"*t\") (wide==\"\\xce\\xbbw\") (!s)", s, view, wide,
		       s.size(), wide.size(), int(s == "short"), int(view.ends_with("t")), int(wide == L"\u03bbw"), int(s.empty()));
	}
	for (int n : {0, 1, 5, 32}) {
		vector<int> v;
		vector<string> names;
		for (int i = 0; i < n; i++) v.push_back(-i * i), names.push_back(string(i, 'a' + i % 26));
		lists(v, names, 4 * count);
		if (n > 4)
			expect("lists v names len(v) v[at] names[at] (names[1]==\"b\") names[2][1]", v, names, v.size(), v[4], names[4], 1, names[2][1]);
		else
			expect("lists v names len(v) v[at] names[at] (names[1]==\"b\") names[2][1]", v, names, v.size(), nullptr, nullptr, nullptr, nullptr);
	}
	vector<Item> items{{1, "first", {3, -4}}, {2, string(25, 's'), {}}};
	vector<vector<long>> grid{{1, 2}, {}, {3}};
	nested(items, grid);
	expect("nested items grid items[1].name len(items[0].sizes) grid[2][0]", items, grid, items[1].name, items[0].sizes.size(), grid[2][0]);

	expect("nested (*(std::vector<Item>*)(&items))[0].id", items[0].id);

	vector<int> numbers{5, 6, 7};
	vector<bool> bits{true, false, false, true, true, false, true, false, false, true};
	others(bits, {'a', 0, 'c'}, {"one", "two"}, numbers, span<const int>(numbers).last<2>());
	expect("others bits bits[9] three two two[1] len(two) some fixed", Json{"[true,false,false,true,true,false,true,false,false,true]"},
	       true, Json{"[97,0,99]"}, Json{"[\"one\",\"two\"]"}, "two", 2, numbers, vector<int>{6, 7});

	const char *on_maybe = "maybe n s item (n==0) (n<0) (-1<n) (n!=nullopt) (!n) (s==\"\") item->name *s";
	maybe(0, "", items[0]);
	expect(on_maybe, 0, "", items[0], 1, 0, 1, 1, 0, 1, "first", "");
	maybe(nullopt, nullopt, nullopt);
	expect(on_maybe, "nullopt", "nullopt", "nullopt", int(optional<int>() == 0), int(optional<int>() < 0), int(-1 < optional<int>()), 0, 1, 0, nullptr, nullptr);

	for (optional<int> a : {optional<int>(), optional<int>(-1)})
		for (optional<int> b : {optional<int>(), optional<int>(-1)}) {
			either(a, b);
			expect("either (a==b) (a!=b) (a<b) (a<=b) (a>b)", int(a == b), int(a != b), int(a < b), int(a <= b), int(a > b));
		}

	for (Choice c : {Choice(), Choice(7), Choice("seven"), Choice(numbers)}) {
		choice(c);
		expect("choice c", c);
		expect("choice (c==\"seven\") (c!=7) (c==monostate) c.1", int(c.index() == 2), int(c.index() != 1), int(c.index() == 0), Json{c.index() == 1 ? "7" : "null"});
	}

	groups({1, "one"}, {-2, "two", {3, true}});
	expect("groups p t p.second t[1] t.2.0 len(t)", Json{"{\"first\":1,\"second\":\"one\"}"}, Json{"[-2,\"two\",[3,true]]"}, "one", "two", 3, 3);

	auto unique = make_unique<Item>(items[0]);
	auto shared = make_shared<Item>(items[1]);
	unique_ptr<int[]> many(new int[3]{4, 5, 6});
	const char *on_owners = "owners u->name *s many[2] n flag (n+1) (u==NULL) (!s)";
	owners(unique, shared, many, atomic<long>(-9), atomic<bool>(true));
	expect(on_owners, "first", items[1], 6, -9, true, -8, 0, 0);

	nodes({{1, "a"}, {2, "b"}}, {1, 2, 3}, {4});
	expect("nodes m len(u) m.size", Json{R"([{"first":1,"second":"a"},{"first":2,"second":"b"}])"}, 3, 2);

	Both both;
	both.serial = 77;
	Right alone;
	alone.serial = 78;
	for (Right *right : {(Right *)&both, &alone}) {
		virtuals(right);
		expect("virtuals right->serial right->Base.serial", right->serial, right->serial);
	}

	tree({1, {{2, {}}, {3, {{4, {}}}}}});
	expect("tree t", Json{R"({"value":1,"children":[{"value":2,"children":[]},{"value":3,"children":[{"value":4,"children":[]}]}]})"});

	for (string s : {string("inside"), string(40, 'o')}) {
		takes(s, numbers);
		expect("takes%return s v len(v) v[1] (s==\"inside\")", s, numbers, 3, 6, int(s == "inside"));
	}

	drops(make_unique<Item>(items[0]), make_shared<Item>(items[1]));
	expect("drops%return *u u->name s->id s->sizes", items[0], "first", 2, items[1].sizes);
	roomy({"x", {"a", "b"}}, {"c", "d"});
#if __clang_major__ >= 19 && __OPTIMIZE__ // it gives `b` no location, as gdb confirms
	expect("roomy%return views", vector<string>{"c", "d"});
#else
	expect("roomy%return b views", Json{R"({"buffer":"x","names":["a","b"]})"}, vector<string>{"c", "d"});
#endif
	late(1, 2, 3, 4, 5, 6, 7, "on the stack");
	expect("late:3 o.n s", 7, "on the stack");

	alignas(16) char garbage[4][64];
	for (int fill : {0xff, 0xa5, 0x7d}) {
		for (int i = 0; i < 4 * 64; i++) garbage[i / 64][i % 64] = fill - i % 64 / 8 * 2;
		damaged(*(string *)garbage[0], *(vector<int> *)garbage[1], *(optional<int> *)garbage[2], *(Choice *)garbage[3]);
		expect("damaged s v len(v) o c", nullptr, nullptr, nullptr, nullptr, nullptr);
	}
	results(0);
	results(count + 1);
}
