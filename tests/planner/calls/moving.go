// Goroutines whose stacks grow, and so move, while calls are pending. One call panics.
package main

import (
	"fmt"
	_ "os/user" // so that it is linked with libc
	"sync"
)

//go:noinline
func climb(n int) int {
	var room [300]int
	room[n%300] = n
	if n == 0 {
		return 0
	}
	return climb(n-1) + room[n%300] - n + 1
}

//go:noinline
func fragile(n int) int {
	if n == 1 {
		panic("one")
	}
	return n
}

//go:noinline
func shield(n int) int {
	defer func() { recover() }()
	return fragile(n)
}

func main() {
	var group sync.WaitGroup
	heights := make([]int, 4)
	for i := range heights {
		group.Add(1)
		go func(i int) { heights[i] = climb(49); group.Done() }(i)
	}
	group.Wait()
	fmt.Println(heights, shield(0), shield(1), shield(2))
}
