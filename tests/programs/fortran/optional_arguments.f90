! An optional argument that is absent may be mapped, by a clause or implicitly, and stays absent in the region.
program optional_arguments
  implicit none
  integer :: array(3), scalar
  array = 1
  scalar = 10
  if (total() /= 0) error stop 'both absent'
  if (total(array) /= 3) error stop 'one absent'
  if (total(array, scalar) /= 13) error stop 'both present'
contains
  integer function total(array, scalar)
    integer, optional :: array(3), scalar
    integer :: found
    !$omp target enter data map(alloc: scalar)
    !$omp target update to(scalar)
    !$omp target map(tofrom: scalar) map(from: found)
    found = 0
    if (present(array)) found = sum(array)
    if (present(scalar)) found = found + scalar
    !$omp end target
    !$omp target exit data map(from: scalar)
    total = found
  end function
end program
