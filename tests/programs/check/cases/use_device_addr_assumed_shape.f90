! Correct: an assumed-shape array in use_device_addr may be handed to a region with has_device_addr, so nothing is
! reported.
! flags: -fopenmp-version=52
! never-says: "error"
! says: "no findings"
program assumed_shape
  implicit none
  real :: heat(20)
  heat = 1
  call warm(heat)
  if (sum(heat) /= 40) stop 1
contains
  subroutine warm(v)
    real :: v(:)
    integer :: k
    !$omp target data map(tofrom: v) use_device_addr(v)
    !$omp target has_device_addr(v)
    do k = 1, 20
      v(k) = v(k) + 1
    end do
    !$omp end target
    !$omp end target data
  end subroutine
end program
