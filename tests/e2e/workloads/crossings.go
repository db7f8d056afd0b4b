// Two goroutines, red and blue, take turns on the same threads and cross from stack to stack. Every
// function that they reach has its goroutine's colour, so a stack shows whether its parts belong
// together.
package main

/*
#cgo CFLAGS: -O2 -g -fno-omit-frame-pointer
void red_callback(void);
void blue_callback(void);

__attribute__((noipa)) static unsigned spin(unsigned n)
{
	unsigned x = n;
	while (n--)
		x = x * x + n;
	return x;
}

__attribute__((noipa)) static unsigned red_in_c(void) { red_callback(); return spin(20000) + 1; }
__attribute__((noipa)) static unsigned blue_in_c(void) { blue_callback(); return spin(20000) + 2; }
*/
import "C"

import (
	"runtime"
	"sync"
	"syscall"
	"time"
)

//go:noinline
func cross() {
	var callers [8]uintptr
	for i := 0; i < 40; i++ {
		runtime.Callers(0, callers[:]) // This works on the system stack.
	}
	for i := 0; i < 100; i++ {
		time.Now() // This calls the vDSO on the system stack.
	}
	for i := 0; i < 4; i++ {
		syscall.Tgkill(syscall.Getpid(), syscall.Gettid(), syscall.SIGURG)
	}
	for i := 0; i < 20; i++ {
		runtime.Gosched()
	}
}

//export red_callback
func red_callback() { cross() }

//export blue_callback
func blue_callback() { cross() }

func isDone() bool {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return usage.Utime.Nano()+usage.Stime.Nano() > int64(time.Second)
}

//go:noinline
func red() {
	for !isDone() {
		C.red_in_c()
		cross()
	}
}

//go:noinline
func blue() {
	for !isDone() {
		C.blue_in_c()
		cross()
	}
}

func main() {
	var done sync.WaitGroup
	done.Add(2)
	go func() { red(); done.Done() }()
	go func() { blue(); done.Done() }()
	done.Wait()
}
