! A sweep in place races, and one into a second array does not.
! sanitize: thread
! only: gcc
program sweep
  implicit none
  integer, parameter :: n = 1000
  real, allocatable :: u(:), v(:)
  real :: total
  integer :: i
  character(len=16) :: run
  call get_command_argument(1, run)
  allocate (u(n), v(n), source=1.0)
  total = 0
! run: in_place
! exit: 66
! finds: "data race" "`u`"
  if (run == "in_place") then
    !$omp target teams distribute parallel do map(u)
    do i = 2, n
      u(i) = u(i) + u(i - 1) ! <- here
    end do
  end if
! run: apart
! never-says: "Sanitizer:"
  !$omp target teams distribute parallel do map(to: u, v) reduction(+: total)
  do i = 2, n
    v(i) = u(i) + u(i - 1)
    total = total + v(i)
  end do
  if (run == "apart" .and. (total /= 1998 .or. v(2) /= 1)) error stop 2
  ! libgfortran takes its locks in both orders for this.
  open (10, file="total.txt")
  write (10, *) total
  close (10)
end program
