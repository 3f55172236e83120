// Prints what each probe must see, as matrix.c does.
#include <cstdio>
#include <string>

#define EXPECT(definition, format, ...) std::printf("[\"%s\", " format "]\n", definition, __VA_ARGS__)
#define KEPT __attribute__((noinline, used))

volatile long total;
volatile int seed = 7;
KEPT void sink(long value) { total = total + value; }

namespace geometry {
int count;
enum class Fill : signed char { None = -1, Solid };
struct Named { std::string name; };
struct Shape {
	int id;
	virtual ~Shape() { sink(id); }
};
struct Circle : Named, Shape {
	static int made;
	long radius;
	Fill fill = Fill::None;
	KEPT Circle(int n) : Named{"wheel"}, radius(-n) { id = n; }
	KEPT ~Circle() { sink(radius); }
	KEPT void grow(int by) { radius += by; sink(count + made); }
	KEPT void grow(long by, const Shape &like) { sink(by + like.id); }
	KEPT long operator[](int at) const { sink(at); return radius; }
};
int Circle::made;
template <class T> struct Box {
	T content;
	KEPT void put(T value) { content = value; sink(value); }
};
template <class T> KEPT void twice(T value) { sink(2 * value); }
} // namespace geometry

namespace other {
int count = -1;
KEPT void grow(int by) { sink(by + count); }
}

KEPT std::string label(std::string text, int n) { sink(n); return text; }

int main()
{
	using namespace geometry;
	int n = seed;

	count = n + 1;
	Circle::made = n + 2;
	EXPECT("Circle::Circle n", "%d", n);
	auto *circle = new Circle(n);
	EXPECT("geometry::Circle::grow this->id radius this->Shape.id fill by", "%d, %d, %d, \"None\", 3", n, -n, n);
	EXPECT("Circle::grow count geometry::Circle::made name._M_dataplus._M_p", "%d, %d, \"wheel\"", n + 1, n + 2);
	EXPECT("grow by like.id", "3, null%s", "");
	circle->grow(n - 4);
	EXPECT("geometry::Circle::grow this->id radius this->Shape.id fill by", "%d, %d, %d, \"None\", %d", n, 3 - n, n, -n);
	EXPECT("Circle::grow count geometry::Circle::made name._M_dataplus._M_p", "%d, %d, \"wheel\"", n + 1, n + 2);
	EXPECT("grow by like.id", "%d, %d", -n, n);
	circle->grow(-n, *circle);
	EXPECT("other::grow by count", "%d, -1", n);
	EXPECT("grow by like.id", "%d, null", n);
	other::grow(n);
	EXPECT("Circle::operator[] at", "%d", n);
	sink((*circle)[n]);

	static Box<short> small;
	static Box<long> large;
	EXPECT("Box::put value", "%d", -n);
	small.put(-n);
	EXPECT("Box::put value", "%d", n);
	large.put(n);
	EXPECT("twice value", "%d", n);
	EXPECT("geometry::twice<int> value", "%d", n);
	twice(n);
	EXPECT("twice value", "%d", n + 1);
	twice(n + 1L);
	EXPECT("label n text._M_string_length", "%d, 5", n);
	label(circle->name, n);
	EXPECT("Circle::~Circle this->id", "%d", n);
	Shape *volatile shape = circle;
	delete shape;
}
