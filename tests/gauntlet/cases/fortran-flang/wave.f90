module grid
  interface
    module subroutine solve(x)
      real(8), intent(inout) :: x
    end subroutine
  end interface
end module

submodule (grid) solver
contains
  module subroutine solve(x)
    real(8), intent(inout) :: x
    call relax(x)
  end subroutine

  subroutine relax(x)
    real(8), intent(inout) :: x
    call spin()
  contains
    subroutine spin()
      integer :: i
      do i = 1, 100000000
        x = x * 0.5d0 + i
      end do
    end subroutine
  end subroutine
end submodule

subroutine step(x)
  use grid
  real(8), intent(inout) :: x
  call solve(x)
end subroutine

program wave
  real(8) :: x
  x = command_argument_count()
  call step(x)
  if (x < 0) print *, x
end program
