! A kernel goes past the section that is mapped.
! sanitize: address
! only: gcc
! run: section
! exit: 1
! finds: "out of bounds: the kernel goes past the end of `u`"
program overrun
  implicit none
  real :: u(200)
  integer :: i, reach
  reach = 100 + command_argument_count()
  !$omp target teams distribute map(from: u(1:100))
  do i = 1, reach
    u(i) = i ! <- here
  end do
  print *, u(1)
end program
