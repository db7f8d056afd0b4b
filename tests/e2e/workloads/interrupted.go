// One thread keeps switching to the system stack, while another sends it signals. So the signal
// handler often interrupts the functions that run there, also in their prologues.
package main

import (
	"runtime"
	"sync/atomic"
	"syscall"
	"time"
)

var target int64

//go:noinline
func keepSwitching() {
	var callers [1]uintptr
	for {
		atomic.StoreInt64(&target, int64(syscall.Gettid()))
		for i := 0; i < 1000; i++ {
			runtime.Callers(0, callers[:])
			runtime.Gosched()
		}
	}
}

func main() {
	go keepSwitching()
	for pid := syscall.Getpid(); ; {
		var usage syscall.Rusage
		syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
		if usage.Utime.Nano()+usage.Stime.Nano() > int64(2*time.Second) {
			return
		}
		for i := 0; i < 10; i++ {
			syscall.Tgkill(pid, int(atomic.LoadInt64(&target)), syscall.SIGURG)
		}
	}
}
