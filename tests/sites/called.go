// Prints, as JSON, what each probe must see. The values come from reflect and from the runtime.
package main

import (
	"fmt"
	"os"
	"reflect"
	"runtime"
	"strings"
	"syscall"
)

type Odd struct {
	A int32
	B int8
	C int64
}
type Cart struct{ Total int }
type Stack[T any] struct{ items []T }
type Wave complex64

var sink int
var kept *int

func want(definition string, values ...any) {
	line := fmt.Sprintf("[%q", definition)
	for _, value := range values {
		line += "," + show(reflect.ValueOf(value))
	}
	fmt.Println(line + "]")
}

func show(value reflect.Value) string {
	var parts []string
	switch value.Kind() {
	case reflect.Invalid:
		return "null"
	case reflect.String:
		return fmt.Sprintf("%q", value.String())
	case reflect.Array, reflect.Slice:
		for i := 0; i < value.Len(); i++ {
			parts = append(parts, show(value.Index(i)))
		}
		return "[" + strings.Join(parts, ",") + "]"
	case reflect.Struct:
		for i := 0; i < value.NumField(); i++ {
			parts = append(parts, fmt.Sprintf("%q:%s", value.Type().Field(i).Name, show(value.Field(i))))
		}
		return "{" + strings.Join(parts, ",") + "}"
	}
	return fmt.Sprint(value)
}

//go:noinline
func mixed(a int8, f float64, odd Odd, call func(), wave Wave, z int) int8 {
	sink += z + int(odd.C)
	return a
}

//go:noinline
func blank(_ int, a int, _ bool, b bool) (_ int, k int) { return a + 40, 7 }

//go:noinline
func many(a, b, c, d, e, f, g, h int, s string, i int, pair [2]int16, j int) (r [2]int, n int8, t [3]int8) {
	return [2]int{a + h, len(s)}, int8(i + j), [3]int8{1, 2, int8(pair[1])}
}

//go:noinline
func assigns(a int, b int) int { a = b; sink = a; b = 3; return a + b }

//go:noinline
func escapes(a int) (r int, q int) { kept = &r; defer func() { r++ }(); return 2 * a, 99 }

//go:noinline
func real() (f float64, c complex128, n int) { return 1.5, 2i, 8 }

//go:noinline
func (c *Cart) Add(n int) (total int) { c.Total += n; return c.Total }

//go:noinline
func (c Cart) Doubled(n int) int { return 2*c.Total + n }

//go:noinline
func (s *Stack[T]) Push(item T, pair [2]int) (depth int, same [2]int) {
	s.items = append(s.items, item)
	return len(s.items), pair
}

//go:noinline
func Larger[T int8 | uint](a, b T) T {
	if a > b {
		return a
	}
	return b
}

//go:noinline
func captured(n int) int {
	count := func() { n += 10 }
	kept = &n
	count()
	return blocked(n)
}

//go:noinline
func blocked(n int) int { return n + *kept }

//go:noinline
func partly(a, b, c, d, e, f, g, h int, s string, after, last int) int {
	blocked(a)
	return len(s) + after + last
}

//go:noinline
func padded(odd Odd, items []int) int {
	blocked(int(odd.A))
	return int(odd.B) + int(odd.C) + len(items) + cap(items)
}

// Optimised code keeps only some parts of these, so a probe may also see nothing.
func parts() {
	want("partly:2 perhaps=len(s)", 4)
	partly(1, 2, 3, 4, 5, 6, 7, 8, "nine", 10, 11)
	want("padded:1 perhaps=odd.C", 3)
	want("padded:2 perhaps=odd.B", -2)
	want("padded:2 perhaps=len(items)", 2)
	want("padded:2 perhaps=items.len", 2)
	padded(Odd{1, -2, 3}, make([]int, 2, 5))
}

func convention() {
	want("main.captured $params", 1)
	want("main.captured:4 n", captured(1)/2)
	want("main.mixed a odd z", -3, Odd{1, -2, 3}, 77)
	want("main.mixed%return $retval odd.B", mixed(-3, 1.5, Odd{1, -2, 3}, nil, 1i, 77), -2)
	_, k := blank(1, 2, false, true)
	want("main.blank%return a b k", 2, true, k)
	r, n, t := many(1, 2, 3, 4, 5, 6, 7, 8, "nine", 10, [2]int16{5, -6}, 11)
	want("main.many s.len i pair j", 4, 10, []int{5, -6}, 11)
	want("main.many%return r n t", r, n, t)
	want("main.assigns%return a b $retval", 1, 2, assigns(1, 2))
	e, q := escapes(8)
	want("main.escapes%return $params r q", 8, e, q)
	_, _, third := real()
	want("main.real%return f n", nil, third)
}

func methods() {
	cart := &Cart{10}
	total := cart.Add(5)
	for _, name := range []string{"main.(*Cart).Add", "main.Cart.Add", "Cart.Add"} {
		want(name+"%return n c->Total total", 5, cart.Total, total)
	}
	want("Cart.Doubled%return c $retval", *cart, cart.Doubled(1))
	want("main.Larger%return a b $retval", -4, -9, Larger[int8](-4, -9))
	want("main.Larger%return a b $retval", 4, 9, Larger[uint](4, 9))
	for _, name := range []string{"main.(*Stack[...]).Push", "Stack.Push"} {
		want(name+"%return item pair depth same", 6, []int{7, 8}, 1, []int{7, 8})
	}
	(&Stack[int]{}).Push(6, [2]int{7, 8})
}

// The traceback starts with "goroutine 7 [running]".
func goroutine() (id int) {
	text := make([]byte, 64)
	fmt.Sscanf(string(text[:runtime.Stack(text, false)]), "goroutine %d", &id)
	return id
}

//go:noinline
func grows(n int) int {
	var room [4096]int
	room[n] = n
	return room[sink&1]
}

func goroutines() {
	for n := 0; n < 3; n++ {
		done := make(chan bool)
		go func() {
			want("main.grows $goid", goroutine())
			want("main.grows%return $goid", goroutine())
			grows(2)
			done <- true
		}()
		<-done
	}
}

func inner() { syscall.Getppid(); marked() }
func outer() { inner() }

//go:noinline
func marked() {
	addresses := make([]uintptr, 16)
	frames := runtime.CallersFrames(addresses[:runtime.Callers(1, addresses)])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		fmt.Println(frame.Function)
	}
}

func main() {
	if len(os.Args) > 1 {
		outer()
		return
	}
	convention()
	parts()
	methods()
	goroutines()
}
