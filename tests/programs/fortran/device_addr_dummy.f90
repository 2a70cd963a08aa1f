! use_device_addr of an assumed-shape dummy gives the device's data, with the dummy's bounds.
program main
  use iso_c_binding
  use omp_lib
  real, target :: heat(20)
  heat = 1
  call warm(heat)
  if (sum(heat) /= 40) error stop 'wrong sum'
  call warm_in_one_directive(heat)
  if (sum(heat) /= 60) error stop 'wrong second sum'
contains
  subroutine warm_in_one_directive(v)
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

  subroutine warm(v)
    real, target :: v(:)
    type(c_ptr) :: want
    integer :: k
    !$omp target data map(tofrom: v)
    want = omp_get_mapped_ptr(c_loc(v), 0)
    !$omp target data use_device_addr(v)
    if (.not. c_associated(want, c_loc(v)) .or. size(v) /= 20) error stop 'not the device address'
    !$omp target has_device_addr(v)
    do k = 1, 20
      v(k) = v(k) + 1
    end do
    !$omp end target
    !$omp end target data
    !$omp end target data
  end subroutine
end program
