// Prints, as JSON, what each probe must see. The values come from package reflect.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"
	"syscall"
	"unsafe"
)

type Name string
type Point struct{ X, Y int16 }
type Base struct{ ID int }
type Extra struct{ Note string }
type Order struct {
	Base
	*Extra
	Items []string
	Err   error
}
type NotFound struct {
	Key   string
	Tried []uint16
	Near  []Point
	Ratio float64
}
type Ring struct{ Next any }
type Shape interface{ Area() int }
type raw string // is JSON already

func (e NotFound) Error() string { return e.Key }
func (p Point) Area() int        { return int(p.X * p.Y) }

const limit = -8

var sink int
var greeting = "hello"

func want(definition string, values ...any) {
	line := fmt.Sprintf("[%q", definition)
	for _, value := range values {
		line += "," + show(reflect.ValueOf(value))
	}
	fmt.Println(line + "]")
}

// boxed keeps a value an interface, for `show`.
func boxed(value any) raw { return raw(show(reflect.ValueOf(&value).Elem())) }

func followed(value reflect.Value) string {
	if inner := reflect.Indirect(value); inner.IsValid() {
		return show(inner)
	}
	return `"nil"`
}

func show(value reflect.Value) string {
	var parts []string
	switch value.Kind() {
	case reflect.Invalid:
		return "null"
	case reflect.String:
		if value.Type().Name() == "raw" {
			return value.String()
		}
		return strings.ReplaceAll(fmt.Sprintf("%q", value.String()), `\x00`, `\u0000`)
	case reflect.Array, reflect.Slice:
		for i := 0; i < value.Len(); i++ {
			parts = append(parts, followed(value.Index(i)))
		}
		return "[" + strings.Join(parts, ",") + "]"
	case reflect.Struct:
		for i := 0; i < value.NumField(); i++ {
			parts = append(parts, fmt.Sprintf("%q:%s", value.Type().Field(i).Name, show(value.Field(i))))
		}
		return "{" + strings.Join(parts, ",") + "}"
	case reflect.Interface:
		if value.IsNil() {
			return `"nil"`
		}
		return fmt.Sprintf(`{"type":%q,"value":%s}`, value.Elem().Type(), followed(value.Elem()))
	case reflect.Complex128:
		return fmt.Sprintf("[%v,%v]", real(value.Complex()), imag(value.Complex()))
	case reflect.Uintptr:
		return fmt.Sprint(value.Uint())
	case reflect.Pointer:
		return fmt.Sprint(value.Pointer())
	}
	return fmt.Sprint(value)
}

//go:noinline
func text(s string, name Name) string { return s + string(name) }

//go:noinline
func lists(numbers []int32, words []string, data []byte) (rest []int32, nested [][]string) {
	sink += len(data)
	return numbers[1:], [][]string{words, nil}
}

//go:noinline
func check(err error) error { return err }

//go:noinline
func hold(x any) any { return x }

//go:noinline
func several(values ...any) (int, string, Shape, float64, error) {
	return len(values), "two", Point{3, -4}, 0.5, io.EOF
}

//go:noinline
func (o *Order) Total(prices map[string]int, each func()) (copy Order, err error) {
	return *o, o.Err
}

//go:noinline
func First[T any](items []T, otherwise T) (T, bool) {
	if len(items) == 0 {
		return otherwise, false
	}
	return items[0], true
}

//go:noinline
func damaged(s string, items []int, err error, x any) { sink++ }

//go:noinline
func long(s string, items []int, x any) { sink++ }

func texts() {
	for _, s := range []string{"", "héllo", "a\x00b"} {
		want(`main.text s len(s) s=="héllo" (name ~ "n*")`, s, len(s), bit(s == "héllo"), 1)
		want("main.text%return s $retval len($retval)", s, text(s, "name"), len(s)+4)
	}
	want(`main.text c=s[1] greeting main.greeting if s ~ "a*b"`, 0, greeting, greeting)
	numbers, words := []int32{7, -8, 9}, []string{"a", "bc"}
	rest, nested := lists(numbers, words, []byte("data"))
	want("main.lists numbers words data data:string", numbers, words, []byte("data"), "data")
	want("main.lists len(words) words[1] numbers[len(words)] numbers[3] data==nil", 2, "bc", 9, nil, 0)
	want("main.lists%return $retval", raw("["+show(reflect.ValueOf(rest))+","+show(reflect.ValueOf(nested))+"]"))
	want("main.lists%return $retval[0] nested[0][1] nested[1]==nil", rest, "bc", 1)
}

func failures() {
	_, missing := os.Open("/no/such/file")
	var none *os.PathError
	for _, err := range []error{
		nil, io.EOF, errors.New("EOF"), missing, fmt.Errorf("loading: %w", missing), syscall.ENOENT,
		NotFound{"key", []uint16{1, 2}, []Point{{3, 4}}, 0.25}, none,
	} {
		want("main.check err", boxed(err))
		want("main.check%return $retval", boxed(check(err)))
		want("main.check err!=nil err==0 !err err==io.EOF err==ENOENT", bit(err != nil), bit(err == nil), bit(err == nil),
			bit(err == io.EOF), bit(err == syscall.ENOENT))
		want(`main.check err.type err.type=="*fs.PathError"`, strings.Trim(fmt.Sprintf("%T", err), "<>"),
			bit(reflect.TypeOf(err) == reflect.TypeOf(missing)))
	}
	want("main.check err==NULL limit if err == syscall.ENOENT", 0, limit)
	want("main.check err.Op err.Path err.Err if err.Err == ENOENT", "open", "/no/such/file", boxed(syscall.ENOENT))
	want(`main.check err:string err.err.Op if err ~ "load*"`, "loading: "+missing.Error(), "open")
	want("main.check err.Near[0].Y if len(err.Key)", 4)
}

func interfaces() {
	for _, x := range []any{
		nil, 42, int8(-3), uint16(42), uint64(1 << 63), true, 1.5, float32(2.5), complex(1, -2), struct{ p *int }{}, []byte("ab"), "text", Name("text"), Point{1, 2}, &Point{5, 6},
		[]*Point{{7, 8}, nil}, []string{"a", "b"}, [2]int{1, 2}, []any{1, nil, "x"}, struct{}{}, Order{Base{1}, nil, nil, io.EOF},
	} {
		value := reflect.ValueOf(x)
		want("main.hold%return x $retval", boxed(x), boxed(hold(x)))
		want(`main.hold x==42 x=="text" x==nil`, bit(x == 42 || x == uint16(42)),
			bit(value.Kind() == reflect.String), bit(x == nil))
	}
	want(`main.hold x:string if x == "ab"`, "ab")
	want("main.hold x+1 if x < 0", -2)
	want(`main.hold ((main.Point *)x.data).Y if x.type == "*main.Point"`, 6)
	n, s, shape, _, err := several(1, "b", io.EOF)
	want("main.several values", []any{1, "b", io.EOF})
	want("main.several%return $retval", []raw{raw(fmt.Sprint(n)), `"two"`, boxed(shape), "null", boxed(err)})
	want("main.several%return $retval[1] $retval[2].Y len($retval)", s, -4, 5)
}

func methods() {
	order := &Order{Base{7}, &Extra{"soon"}, []string{"tea"}, syscall.EPERM}
	want("Order.Total *o o.Items[0] o.ID o.Note len(prices) each==nil", *order, "tea", 7, "soon", 2, 1)
	copy, err := order.Total(map[string]int{"tea": 3, "cake": 4}, nil)
	want("Order.Total%return copy err $retval.copy.Err==err", copy, boxed(err), 1)
	word, found := First([]string{"one"}, "none")
	want("First%return items otherwise $retval[0] $retval[1]", []string{"one"}, "none", word, found)
	failure, found := First[error](nil, io.EOF)
	want("First%return items otherwise $retval[0] $retval[1]", []int{}, boxed(io.EOF), boxed(failure), found)
}

// The collector must not meet these values, so they are made where it looks for no pointers.
func damage() {
	zeros := new([16]uintptr)
	good := uintptr(unsafe.Pointer(zeros))
	for _, words := range [][3]uintptr{{1 << 44, 3, 3}, {good, 1 << 62, 2}} {
		pointer := unsafe.Pointer(&words)
		damaged(*(*string)(pointer), *(*[]int)(pointer), *(*error)(pointer), *(*any)(pointer))
		want("main.damaged s items err x", nil, nil, nil, nil)
	}
	ring := &Ring{}
	ring.Next = ring
	long(strings.Repeat("x", 1000), make([]int, 1000), ring)
}

func bit(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

func main() {
	texts()
	failures()
	interfaces()
	methods()
	damage()
}
