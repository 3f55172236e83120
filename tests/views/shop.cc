// Calls order() six times: with 0 to 4 lines, and then with 1,000 and a very long name.
#include <memory>
#include <optional>
#include <string>
#include <vector>

struct Line { std::string item; int amount; };
struct Order {
	std::string customer;
	std::vector<Line> lines;
	std::vector<int> amounts;
	std::optional<int> discount;
	void (*done)();
};

void on_done() {}
__attribute__((noipa)) void order(const std::shared_ptr<Order> &o, std::vector<std::string> tags) { tags.clear(); }

int main()
{
	for (int n : {0, 1, 2, 3, 4, 1000}) {
		auto o = std::make_shared<Order>();
		o->customer = n == 1000 ? std::string(5000, 'z') : n % 2 ? "ann" : "a customer with a long name";
		for (int i = 0; i < n; i++)
			o->lines.push_back({"item " + std::to_string(i), i + 1}), o->amounts.push_back(i + 1);
		if (n == 2 || n == 3)
			o->discount = 10 * (n - 2);
		o->done = on_done;
		order(o, {"web", n % 2 ? "odd" : "even"});
	}
}
