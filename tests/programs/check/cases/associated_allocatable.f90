! Correct: updates of an allocatable that is associated with device memory draw no warning.
! never-says: "unmapped data"
! says: "no findings"
program main
  use iso_c_binding
  use omp_lib
  real(8), allocatable, target :: a(:)
  type(c_ptr) :: d
  allocate (a(40)); a = 1
  d = omp_target_alloc(320_c_size_t, 0)
  if (omp_target_associate_ptr(c_loc(a), d, 320_c_size_t, 0_c_size_t, 0) /= 0) error stop 'associate'
  !$omp target update to(a)
  !$omp target teams distribute parallel do
  do i = 1, 40
    a(i) = a(i) + i
  end do
  !$omp target update from(a)
  if (a(40) /= 41) error stop 'wrong values'
  if (omp_target_disassociate_ptr(c_loc(a), 0) /= 0) error stop 'disassociate'
  call omp_target_free(d, 0)
end program
