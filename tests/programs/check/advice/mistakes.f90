! As mistakes.c, with a module's allocatables.
module fields
  real(8), allocatable :: heat(:), source(:), flux(:)
end module

program mistakes
  use fields
  implicit none
  real(8) :: total
  integer :: i
  allocate (heat(700), source(700), flux(700))
  heat = 0
  source = 0
  flux = 1
  total = 0
  !$omp target enter data map(to: heat, source)
  !$omp target enter data map(alloc: flux)
  source(9) = 2
  !$omp target teams distribute parallel do
  do i = 1, 700
    heat(i) = source(i) + flux(i)
  end do
  if (heat(9) /= 3) total = -1
  !$omp target
  total = total + heat(9)
  !$omp end target
  !$omp target exit data map(delete: heat, source, flux)
  if (total /= 3) stop 1
end program
