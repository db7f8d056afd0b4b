// Spins in an inlined function, and then makes the runtime work on its own stacks.
package main

import "runtime"

var sink uint32

func mix(x, n uint32) uint32 { return x*x + n }

//go:noinline
func spin(n uint32) (x uint32) {
	for ; n > 0; n-- {
		x = mix(x, n)
	}
	return x
}

func turn(n uint32) uint32 {
	return spin(n) + 1 // CALLS SPIN
}

func main() {
	sink = turn(400000000) // CALLS TURN
	for i := 0; i < 300; i++ {
		runtime.GC()
	}
}
