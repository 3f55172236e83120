// Prints what each probe must see, as matrix.c does.
use std::hint::black_box;

mod shop {
    use std::hint::black_box;

    #[derive(Clone, Copy)]
    pub enum State { Open = 1, Paid }

    pub struct Order { pub id: i32, pub state: State, pub span: (u8, i64) }

    pub trait Priced { fn price(&self, rate: i64) -> i64; }

    impl Order {
        #[inline(never)]
        pub fn pay(&mut self, amount: i16, payer: &str) {
            black_box((amount, payer, self.id, self.span));
            self.state = State::Paid;
        }
    }

    impl Priced for Order {
        #[inline(never)]
        fn price(&self, rate: i64) -> i64 { black_box(self).id as i64 * rate }
    }

    #[inline(never)]
    pub fn log<T: Copy>(value: T) { black_box(value); }
}

fn main() {
    use shop::*;
    let n = black_box(7);
    let mut order = Order { id: -n, state: State::Open, span: (1, -9) };
    println!(r#"["shop::Order::pay self.id self->state self.span.1 amount payer", -7, "Open", -9, -3, "ann"]"#);
    black_box(&mut order).pay(black_box(-3), black_box(&"anna"[..3]));
    println!(r#"["Order::price rate", 11]"#);
    println!(r#"["Order::price%return $retval", -77]"#);
    black_box(order.price(black_box(11)));
    println!(r#"["orders::shop::log value", -7]"#);
    log(-n);
    println!(r#"["orders::shop::log value", 7]"#);
    log(n as u8);
}
