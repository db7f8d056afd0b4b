// Faults at the first instruction of a function, and recovers, again and again.
package main

var sum int

//go:noinline
func spin() {
	for i := 0; i < 2000; i++ {
		sum += i
	}
}

//go:noinline
func load(pointer *int) int { return *pointer }

//go:noinline
func attempt() {
	defer func() {
		spin()
		recover()
	}()
	load(nil)
}

func main() {
	for i := 0; i < 40000; i++ {
		attempt()
	}
}
