// Goroutines place orders side by side, on stacks that grow, and change threads as they wait.
package main

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
)

//go:noinline
func deep(n int) int {
	var ballast [4096]byte
	ballast[n] = 1
	if n == 0 {
		runtime.Gosched()
		return 0
	}
	return deep(n-1) + int(ballast[n])
}

//go:noinline
func reserve(id int) (int, error) {
	if id == 2 {
		return 0, errors.New("sold out")
	}
	return 10 * id, nil
}

//go:noinline
func charge(id int) { panic(id) }

//go:noinline
func tryCharge(id int) (paid bool) {
	defer func() { recover() }()
	charge(id)
	return true
}

//go:noinline
func order(id int) error {
	deep(2)
	tryCharge(id)
	if _, err := reserve(id); err != nil {
		return fmt.Errorf("order %d: %w", id, err)
	}
	return nil
}

func main() {
	var group sync.WaitGroup
	for id := 1; id <= 3; id++ {
		group.Add(1)
		go func(id int) { deep(0); order(id); group.Done() }(id)
	}
	group.Wait()
}
