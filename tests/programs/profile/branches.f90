! The loop sees one array under another name and one not at all, and reads them in branches and in the last procedure.
module fields
  implicit none
  integer, parameter :: n = 4096
  real(8), allocatable :: heat(:), next(:)
contains
  subroutine start()
    allocate (heat(n), next(n), source=0d0)
  end subroutine

  subroutine advance()
    integer :: i
    !$omp target teams distribute parallel do map(to: heat) map(tofrom: next)
    do i = 2, n - 1
      next(i) = 0.49d0*(heat(i - 1) + heat(i + 1)) + 1
    end do
    !$omp target teams distribute parallel do map(to: next) map(tofrom: heat)
    do i = 2, n - 1
      heat(i) = next(i)
    end do
  end subroutine
end module

program port
  use fields, only: start, advance, temperature => heat
  implicit none
  integer :: step

  call start()
  do step = 1, 120
    call advance()
    if (step == 30) then
      print *, sum(temperature)
    else if (step == 60) then
      print *, temperature(9)
    end if
    if (step == 90) call show()
  end do
  call show()
contains
  subroutine show()
    print *, maxval(temperature)
  end subroutine
end program
