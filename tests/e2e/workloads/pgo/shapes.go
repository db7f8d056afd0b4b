// Has calls that Go's compiler inlines or devirtualizes only if a profile says that they are hot.
package main

type shape interface{ area(uint) uint }

type byPointer struct{ side uint }
type byValue struct{ side, height uint }

func (s *byPointer) area(x uint) uint {
	return x%s.side + x/(s.side+1)*31
}

// This is too large to be inlined into the wrapper through which the interface calls it.
func (s byValue) area(x uint) uint {
	x = x%s.side + x/(s.side+1)*3 + x>>3 + x<<7
	x = x%(s.side+2) + x/(s.side+3)*5 + x>>4 + x<<6
	x = x%(s.side+4) + x/(s.side+5)*7 + x>>5 + x<<5
	return x%s.side + x/s.height*17
}

func large(x, y uint) uint {
	x = x%y + x/(y+1)*3 + x>>3 + x<<7
	x = x%(y+2) + x/(y+3)*5 + x>>4 + x<<6
	x = x%(y+4) + x/(y+5)*7 + x>>5 + x<<5
	x = x%(y+6) + x/(y+7)*9 + x>>6 + x<<4
	return x
}

func small(x uint) uint {
	return large(x, x|77) // inlined caller
}

//go:noinline
func generic[T ~uint](x T) T {
	return T(large(uint(x), 91)) // generic caller
}

//go:noinline
func work(first, second shape, rounds int) (sum uint) {
	for i := 0; i < rounds; i++ {
		sum += first.area(sum + 9)  // pointer receiver
		sum += second.area(sum + 9) // value receiver
		sum += small(sum)
		sum += generic(sum)
	}
	return sum
}

func main() {
	println(work(&byPointer{1009}, byValue{1013, 7}, 3000000))
}
