// Pointers into stacks that move, on goroutines that change threads, while calls are pending.
package main

import (
	"fmt"
	"runtime"
	"sync"
)

type tally struct{ id, total int }

//go:noinline
func deepen(n int) int {
	var room [100]int
	room[n%100] = n
	if n == 0 {
		runtime.Gosched()
		return 0
	}
	return deepen(n-1) + room[n%100]
}

// Neither the tally nor the parts escape to the heap.
//
//go:noinline
func add(t *tally, parts []int, depth int) int {
	t.total = deepen(depth)
	parts[1] = t.total + t.id
	if depth == 50 {
		panic(depth)
	}
	return t.total
}

func attempt(id, depth int) int {
	defer func() { recover() }()
	var parts [2]int
	return add(&tally{id, -1}, parts[:], depth)
}

func main() {
	var group sync.WaitGroup
	results := make([]int, 16)
	for id := range results {
		group.Add(1)
		go func(id int) {
			results[id] = attempt(id, 50) + attempt(id, 200) + attempt(id, 2000)
			group.Done()
		}(id)
	}
	group.Wait()
	fmt.Println(results)
}
