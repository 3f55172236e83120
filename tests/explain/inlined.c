struct order { long id; short price; };
volatile long till;

static inline void charge(struct order *order) { till += order->price; }

__attribute__((noipa)) void first(struct order *order) { charge(order); }
__attribute__((noipa)) void again(struct order *order) { charge(order); till++; }
__attribute__((noipa)) void second(long unused, struct order *order) { charge(order); }

int main(void) { return 0; }
