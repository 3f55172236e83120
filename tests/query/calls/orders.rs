#[derive(Debug)]
pub enum Fault { SoldOut(u32), Declined }

#[inline(never)]
pub fn coupon(id: u32) -> Result<u32, Fault> { if id > 0 { Err(Fault::Declined) } else { Ok(1) } }

#[inline(never)]
pub fn reserve(id: u32) -> Result<u32, Fault> {
    if id == 2 { Err(Fault::SoldOut(id)) } else { Ok(10 * id) }
}

#[inline(never)]
pub fn order(id: u32) -> Result<u64, Fault> {
    let discount = coupon(id).unwrap_or(0);
    Ok((reserve(id)? - discount).into())
}

fn main() {
    for id in 1..4 {
        std::hint::black_box(order(std::hint::black_box(id)).is_ok());
    }
}
