! Mistake: a region reduces into a scalar that no clause maps, so it is firstprivate and the host reads its old value.
! says: "lost result" "firstprivate" "add `map(tofrom: total)`"
program main
  real(8) :: weight(100), total
  integer :: i
  weight = 2; total = 0
  !$omp target map(to: weight) ! <- here
  !$omp parallel do reduction(+: total)
  do i = 1, 100
    total = total + weight(i)
  end do
  !$omp end target
  print *, total, 'and should be 200'
end program
