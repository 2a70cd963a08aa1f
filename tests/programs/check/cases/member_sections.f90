! Correct: sections of two array components lie inside their derived type, so nothing is reported.
! never-says: "error"
! says: "no findings"
program member_sections
  implicit none
  type :: pair
    real :: old(8), new(8)
  end type
  type(pair), save :: field
  integer :: k

  field%old = 1
  field%new = 0
  !$omp target map(tofrom: field%old(4:7), field%new(4:7))
  do k = 4, 7
    field%new(k) = 2 * field%old(k)
  end do
  !$omp end target
  if (sum(field%new) /= 8) stop 1
end program
