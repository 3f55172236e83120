// Types that C cannot have, in a program that cannot load without its BTF.
#![no_std]
#![no_main]
#![allow(warnings)]
use core::mem::{transmute, MaybeUninit};

#[repr(C)]
pub struct Slot<T> { pub value: MaybeUninit<T>, pub count: u64 }
pub struct Mixed { pub a: u8, pub b: u64, pub c: u16, pub unit: (), pub pair: (u8, u32) }
pub struct Odd { pub name: Option<&'static str>, pub letters: [char; 2], pub units: [(); 2] }
pub enum Shape { Dot, Line(u32), Rect { größe: u64, flag: bool } }
pub enum Niche { Empty, Full(u64, bool) }
pub enum Color { Red, Green }

// As libbpf's __uint and __type declare a map.
#[repr(C)]
pub struct Map<V> {
    r#type: *const [i32; 2],
    max_entries: *const [i32; 1],
    key: *const u32,
    value: *const V,
}

#[no_mangle]
#[link_section = ".maps"]
pub static mut SLOTS: Map<Slot<u8>> =
    Map { r#type: 0 as _, max_entries: 0 as _, key: 0 as _, value: 0 as _ };
#[no_mangle] pub static mut MIXED: Mixed = Mixed { a: 1, b: 2, c: 3, unit: (), pair: (4, 5) };
#[no_mangle] pub static mut ODD: Odd = Odd { name: None, letters: ['a', 'b'], units: [(); 2] };
#[no_mangle] pub static mut SHAPE: Shape = Shape::Line(3);
#[no_mangle] pub static mut NICHE: Niche = Niche::Empty;
#[no_mangle] pub static mut COLOR: Color = Color::Green;
#[no_mangle] pub static mut NOTHING: () = ();
#[no_mangle] pub static mut LETTER: char = 'x';
#[no_mangle] pub static mut HOOK: Option<fn(char, u32) -> u32> = None;
static mut PARTLY_USED: [u64; 2] = [0; 2];

// The kernel takes a callback only with BTF.
unsafe extern "C" fn add<T>(_: u32, _: &T) -> u64 {
    let lookup: extern "C" fn(*mut Map<Slot<u8>>, &u32) -> *mut Slot<u8> = transmute(1usize);
    if let Some(slot) = lookup(&mut SLOTS, &0).as_mut() {
        PARTLY_USED[0] += MIXED.c as u64;
        slot.count = PARTLY_USED[0];
    }
    0
}

#[no_mangle]
#[link_section = "raw_tp"]
pub unsafe extern "C" fn test(_: *mut core::ffi::c_void) -> i32 {
    let repeat: extern "C" fn(u32, usize, usize, u64) -> i32 = transmute(181usize);
    repeat(4, add::<u16> as usize, 0, 0)
}

#[no_mangle]
#[link_section = "license"]
pub static LICENSE: [u8; 4] = *b"GPL\0";
