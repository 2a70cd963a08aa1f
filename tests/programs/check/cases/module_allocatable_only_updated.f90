! Mistake: a declare target allocatable is updated but never mapped. The finding names it.
! exit: 23
! says: "names `coef" "1 error"
! never-says: "`...`"
module table
  implicit none
  real(8), allocatable :: coef(:)
  !$omp declare target(coef)
contains
  real(8) function pick(i)
    !$omp declare target
    integer, value :: i
    pick = coef(i)
  end function
end module

program main
  use table
  implicit none
  real(8) :: got
  allocate(coef(40))
  coef = 3
  !$omp target update to(coef)
  !$omp target map(from: got)
  got = pick(7)
  !$omp end target
  print *, got
end program
