// Spins in an inlined function, and then makes the runtime work on its own stacks.
package main

import "runtime"

var sink uint32

func mix(n uint32) (x uint32) {
	for ; n > 0; n-- {
		x = x*x + n
	}
	return x
}

//go:noinline
func spin(n uint32) uint32 { return mix(n) + 1 }

func turn(n uint32) uint32 {
	return spin(n) + 1 // CALLS SPIN
}

func main() {
	sink = turn(200000000) // CALLS TURN
	for i := 0; i < 300; i++ {
		runtime.GC()
	}
}
