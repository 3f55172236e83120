// Prints what each probe must see, as matrix.c does. It builds with every rustc from 1.63 on.
#![allow(dead_code, unused_must_use, improper_ctypes_definitions)]
use std::borrow::Cow;
use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::future::Future;
use std::io;
use std::mem::{transmute, ManuallyDrop};
use std::num::{NonZeroU128, NonZeroU32};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{atomic::AtomicU32, Arc};
use std::task::{Context, Poll, Wake};

macro_rules! expect {
    ($definition:expr, $values:expr) => { println!("[{:?}, {}]", $definition, $values) };
}

/// The optimiser must assume that this reads and changes the value.
#[inline(always)]
fn hide<T>(mut value: T) -> T {
    unsafe { std::arch::asm!("/* {0} */", in(reg) &mut value) };
    value
}

/// Each caller passes another number, so that no two functions are merged.
#[inline(never)]
fn mark(number: u32) { hide(number); }

#[inline(never)]
fn show<T, const LINE: u32>(value: T) { mark(LINE); std::mem::forget(hide(value)); }

enum Cmd { Quit, Get(u32), Put(String, u8), Move { x: i16, y: i16 } }
enum Tree { Leaf(u8), Fork(Vec<Tree>) }
enum Chain<'a> { End, Link(&'a Chain<'a>) }
enum Two { A, B }
enum Niche { A, Flag(bool), B, C }
enum Only { One(u16) }
struct Meters(u32);
struct Span(u8, i64);
struct User { id: u32, name: String, tags: Vec<&'static str>, boss: Option<u64> }
#[repr(C)] struct Point { x: i32, y: i32 }
#[repr(C)] struct Three { a: u32, b: u32, c: u32 }
#[repr(C)] struct Wrapped(u32);

/// Each value is returned by a function of its own, and is then an argument.
macro_rules! values {
    ($($name:ident: $type:ty = $value:expr => $json:expr;)*) => {
        $(mod $name {
            use super::*;
            #[inline(never)]
            pub(crate) fn make() -> $type { mark(NUMBER); hide($value) }
            pub const NUMBER: u32 = number(stringify!($name));
        })*
        fn values() {
            $(
                expect!("make@values.rs%return $retval", $json);
                let value = $name::make();
                expect!("show value", $json);
                show::<$type, { $name::NUMBER }>(value);
            )*
        }
    };
}

const fn number(name: &str) -> u32 {
    let (mut hash, mut at) = (0u32, 0);
    while at < name.len() {
        hash = hash.wrapping_mul(31) ^ name.as_bytes()[at] as u32;
        at += 1;
    }
    hash
}

fn user() -> User { User { id: 7, name: "ann".into(), tags: vec!["a", "bc"], boss: None } }

values! {
    int: i32 = -5 => "-5";
    wide: u128 = 1 << 100 => "1267650600228229401496703205376";
    none: Option<u32> = None => r#""None""#;
    some: Option<u32> = Some(9) => r#"{"Some": 9}"#;
    some_byte: Option<u8> = Some(200) => r#"{"Some": 200}"#;
    some_bool: Option<bool> = Some(false) => r#"{"Some": false}"#;
    no_bool: Option<Option<bool>> = Some(None) => r#"{"Some": "None"}"#;
    some_wide: Option<u128> = Some(1 << 64) => r#"{"Some": 18446744073709551616}"#;
    non_zero: Option<NonZeroU32> = NonZeroU32::new(4) => r#"{"Some": 4}"#;
    wide_niche: Option<NonZeroU128> = NonZeroU128::new(1 << 64) => r#"{"Some": 18446744073709551616}"#;
    some_text: Option<String> = Some("é\0x".into()) => r#"{"Some": "é\u0000x"}"#;
    no_text: Option<String> = None => r#""None""#;
    some_str: Option<&'static str> = Some("abc") => r#"{"Some": "abc"}"#;
    some_two: Option<(Two, u8)> = None => r#""None""#;
    ok: Result<u64, u64> = Ok(1 << 40) => r#"{"Ok": 1099511627776}"#;
    ok_unit: Result<(), u32> = Ok(()) => r#"{"Ok": "()"}"#;
    err_mixed: Result<u64, u32> = Err(3) => r#"{"Err": 3}"#;
    err_signs: Result<u64, i64> = Err(-3) => r#"{"Err": -3}"#;
    err_small: Result<u32, u8> = Err(3) => r#"{"Err": 3}"#;
    err_text: Result<Vec<u8>, String> = Err("no".into()) => r#"{"Err": "no"}"#;
    os_error: io::Result<usize> = Err(io::Error::from_raw_os_error(2)) => r#"{"Err": {"Os": 2}}"#;
    error_kind: io::Result<()> = Err(io::ErrorKind::TimedOut.into()) => r#"{"Err": {"Simple": "TimedOut"}}"#;
    infallible: Result<u32, Infallible> = Ok(6) => r#"{"Ok": 6}"#;
    quit: Cmd = Cmd::Quit => r#""Quit""#;
    put: Cmd = Cmd::Put("k".into(), 2) => r#"{"Put": ["k", 2]}"#;
    moved: Cmd = Cmd::Move { x: 1, y: -2 } => r#"{"Move": {"x": 1, "y": -2}}"#;
    niche: Niche = Niche::C => r#""C""#;
    only: Only = Only::One(3) => r#"{"One": 3}"#;
    tree: Tree = Tree::Fork(vec![Tree::Leaf(1), Tree::Fork(vec![Tree::Leaf(2)])])
        => r#"{"Fork": [{"Leaf": 1}, {"Fork": [{"Leaf": 2}]}]}"#;
    string: String = "hello"[1..].into() => r#""ello""#;
    empty: String = String::new() => r#""""#;
    text: &'static str = &"hello"[..4] => r#""hell""#;
    boxed_text: Box<str> = "box".into() => r#""box""#;
    shared_text: Arc<str> = "arc".into() => r#""arc""#;
    cow: Cow<'static, str> = "moo".into() => r#"{"Borrowed": "moo"}"#;
    numbers: Vec<i16> = vec![1, -2, 3] => "[1, -2, 3]";
    letters: Vec<char> = vec!['a', '€'] => "[97, 8364]";
    units: Vec<()> = vec![(), ()] => r#"["()", "()"]"#;
    strings: Vec<String> = vec!["a".into(), "".into()] => r#"["a", ""]"#;
    options: [Option<u8>; 2] = [Some(1), None] => r#"[{"Some": 1}, "None"]"#;
    slice: &'static [u32] = &[4, 5, 6][1..] => "[5, 6]";
    boxed_slice: Box<[u8]> = vec![1, 2].into() => "[1, 2]";
    shared_slice: Rc<[u128]> = vec![8, 9].into() => "[8, 9]";
    path_buf: PathBuf = "/tmp/a".into() => r#""/tmp/a""#;
    path: &'static Path = Path::new("b/c") => r#""b/c""#;
    os_string: OsString = "os".into() => r#""os""#;
    os_str: &'static OsStr = OsStr::new("str") => r#""str""#;
    c_string: CString = CString::new("c").unwrap() => r#""c""#;
    referred: &'static Option<String> = Box::leak(Box::new(Some("r".into()))) => r#"{"Some": "r"}"#;
    pair: (u8, i64) = (1, -9) => "[1, -9]";
    small_pair: (bool, u16) = (true, 9) => "[true, 9]";
    triple: (u8, u16, u8) = (1, 2, 3) => "[1, 2, 3]";
    nested: (&'static str, (u32,)) = ("a", (2,)) => r#"["a", [2]]"#;
    meters: Meters = Meters(5) => "5";
    span: Span = Span(1, -1) => "[1, -1]";
    cells: (Cell<u8>, AtomicU32) = (Cell::new(1), AtomicU32::new(2)) => "[1, 2]";
    point: Point = Point { x: 1, y: -1 } => r#"{"x": 1, "y": -1}"#;
    three: Three = Three { a: 1, b: 2, c: 3 } => r#"{"a": 1, "b": 2, "c": 3}"#;
    bytes: [u8; 16] = [7; 16] => "[7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7]";
    record: User = user() => r#"{"id": 7, "name": "ann", "tags": ["a", "bc"], "boss": "None"}"#;
}

#[inline(never)]
fn follow(boxed: Box<User>, counted: Rc<User>, shared: Arc<u128>, maybe: Option<Box<User>>) {
    mark(1);
    std::mem::forget(hide((boxed, counted, shared, maybe)));
}

#[inline(never)]
fn ask(users: &Vec<User>, cmd: &Cmd, data: &[u8], chain: &Chain) {
    mark(2);
    hide((users, cmd, data, chain));
}

#[inline(never)]
fn consume(mut name: String) -> usize {
    name.replace_range(..1, "X");
    hide(name).len()
}

#[inline(never)]
fn many(a: &str, b: (u8, u16, u8), c: Option<u8>, d: bool, e: &str, f: u16, g: (bool, i64)) {
    mark(4);
    std::mem::forget(hide((a, b, c, d, e, f, g)));
}

#[inline(never)]
fn late(a: &str, b: &str, c: &str, name: String) {
    hide((a, b, c));
    mark(5);
    hide(name);
}

#[inline(never)]
fn release(boxed: Box<User>, counted: Rc<User>, maybe: Option<Box<User>>) {
    mark(6);
    hide((boxed, counted, maybe));
}

#[inline(never)]
fn damaged(text: &String, list: &Vec<u32>, cmd: &Option<u32>, long: &Vec<u64>) {
    mark(3);
    hide((text, list, cmd, long));
}

fn expressions() {
    expect!("follow boxed.name counted->tags[1] *shared maybe.Some.id (*counted).id", r#""ann", "bc", 12, 7, 7"#);
    follow(hide(Box::new(user())), hide(Rc::new(user())), hide(Arc::new(12)), hide(Some(Box::new(user()))));

    let users = hide(vec![user(), User { boss: Some(7), name: "bob".into(), ..user() }]);
    let (end, cmd) = (Chain::End, hide(Cmd::Put("key".into(), 2)));
    expect!("ask len(users) users[1].name users[2].id users[1].boss.Some users[0].boss.Some", r#"2, "bob", null, 7, null"#);
    expect!("ask cmd.Put.0 cmd.Get (cmd == Put) (cmd != Cmd::Quit) (*chain.Link == End)", r#""key", null, 1, 1, 1"#);
    expect!("ask data:string data[1] len(data) len(*users)", r#""GET", 69, 3, 2"#);
    expect!(r#"ask len(data) if users[1].name ~ "b*" && cmd.Put.0 == "key" && !users[0].boss"#, "3");
    ask(hide(&users), hide(&cmd), hide(&b"GET /"[..3]), hide(&Chain::Link(&end)));

    expect!("values::consume%return name $retval", r#""freed", 5"#);
    hide(consume(hide("freed".into())));

    expect!("many@values.rs%return a b c d e f g", r#""a", [1, 2, 3], {"Some": 4}, true, "e", 6, [false, -7]"#);
    many(hide("a"), hide((1, 2, 3)), hide(Some(4)), hide(true), hide("e"), hide(6), hide((false, -7)));

    expect!("values::late name", r#""on the stack""#);
    late(hide("a"), hide("b"), hide("c"), hide("on the stack".into()));

    expect!("release%return boxed.name (*boxed).tags counted.name maybe.Some.name", r#""ann", ["a", "bc"], "ann", "ann""#);
    release(hide(Box::new(user())), hide(Rc::new(user())), hide(Some(Box::new(user()))));

    // More items than room, an address that is not mapped, and a tag that no variant has.
    let mut text = ManuallyDrop::new(String::with_capacity(4));
    let list = ManuallyDrop::new(unsafe { Vec::from_raw_parts(hide(4096usize) as *mut u32, 2, 2) });
    let (tagless, long) = (hide([7u32, 7]), (0..100).collect::<Vec<u64>>());
    let words: &mut [usize; 3] = unsafe { transmute(hide(&mut *text)) };
    *words.iter_mut().find(|word| **word == 0).unwrap() = 5;
    expect!("damaged text len(text) list cmd len(long) long[99]", "null, null, null, null, 100, 99");
    damaged(hide(&text), hide(&list), unsafe { transmute(hide(&tagless)) }, hide(&long));
}

/// No caller uses all that these return, or C's convention applies.
mod changed {
    use super::*;
    pub struct Counter(pub u64);
    impl Counter {
        #[inline(never)] pub(crate) fn get_dropped(&self) -> u64 { mark(10); self.0 * 3 }
        #[inline(never)] pub(crate) fn get_second(&self) -> (u64, u64) { mark(11); (self.0 * 3, self.0 + 9) }
        #[inline(never)] pub(crate) fn get_tag(&self) -> Option<u64> { mark(12); if self.0 > 1 { Some(self.0 * 5) } else { None } }
        #[inline(never)] pub(crate) fn get_constant(&self) -> Result<u32, u32> { mark(13); Ok(8) }
        #[inline(never)] pub(crate) fn get_after_call(&self) -> u64 { inner(self.0) + 1 }
    }
    #[inline(never)] pub(crate) fn get_free(n: u64) -> (u64, u64) { mark(14); (n * 3, n + 9) }
    #[inline(never)] pub(crate) extern "C" fn get_c_point(n: i32) -> Point { mark(15); Point { x: n, y: -n } }
    #[inline(never)] pub(crate) extern "C" fn get_c_three(out: &mut u32) -> Three { *out += 1; Three { a: *out, b: 2, c: 3 } }
    #[inline(never)] pub(crate) fn get_wrapped(n: u32) -> (Wrapped, u32) { mark(16); (Wrapped(n), n + 1) }
    #[inline(never)] pub(crate) fn get_float(n: u32) -> Option<f64> { mark(17); if n > 9 { Some(n as f64) } else { None } }
    #[inline(never)] pub(crate) fn get_same(r: Result<u64, i64>) -> Result<u64, i64> { r }
}

#[inline(never)]
fn inner(n: u64) -> u64 { hide(n) * 7 }

fn changed() {
    use changed::*;
    let counter = Counter(hide(4));
    hide(inner(hide(1)));
    for json in ["12", "[12, 13]", r#"{"Some": 20}"#, r#"{"Ok": 8}"#, "29", "[12, 13]", r#"{"x": 4, "y": -4}"#,
                 r#"{"a": 1, "b": 2, "c": 3}"#, "[4, 5]", r#""None""#, r#"{"Err": -1}"#] {
        expect!("get_*@values.rs%return $retval", json);
    }
    counter.get_dropped();
    hide(counter.get_second().1);
    hide(counter.get_tag().is_some());
    hide(counter.get_constant());
    counter.get_after_call();
    hide(get_free(hide(4)).1);
    hide(get_c_point(hide(4)));
    hide(get_c_three(hide(&mut 0)));
    hide(get_wrapped(hide(4)));
    hide(get_float(hide(4)));
    hide(get_same(hide(Err(-1))));
}

struct Yield(bool);
impl Future for Yield {
    type Output = ();
    fn poll(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<()> {
        if std::mem::replace(&mut self.0, true) { Poll::Ready(()) } else { Poll::Pending }
    }
}

struct Idle;
impl Wake for Idle { fn wake(self: Arc<Self>) {} }

#[inline(never)]
async fn serve(id: u32, name: String) -> Result<u64, String> {
    let total = inner(id as u64);
    Yield(false).await;
    let seen = vec![total, name.len() as u64];
    Yield(false).await;
    let sum = inner(seen[1]) + total + name.len() as u64;
    Ok(sum + id as u64)
}

fn futures() {
    expect!("serve::{async_fn#0} id name total seen", r#"3, "ann", null, null"#);
    expect!("serve::{async_fn#0} id name total seen", r#"3, "ann", 21, null"#);
    expect!("serve::{async_fn#0} id name total seen", r#"3, "ann", 21, [21, 3]"#);
    for json in [r#""Pending""#, r#""Pending""#, r#"{"Ready": {"Ok": 48}}"#] {
        expect!("serve::{async_fn#0}%return id $retval", format!("3, {}", json));
    }
    expect!("serve:5 id name total seen", r#"3, "ann", 21, [21, 3]"#);
    let mut future: Pin<Box<dyn Future<Output = _>>> = hide(Box::pin(serve(hide(3), "ann".into())));
    let waker = Arc::new(Idle).into();
    while future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {}
}

fn main() {
    values();
    expressions();
    changed();
    futures();
}
