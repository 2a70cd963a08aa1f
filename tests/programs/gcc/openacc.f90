! A data region and `enter data` hold an array apart, a queue keeps its order, and the routines take descriptors.
! flags: -fopenacc
! env: ACC_DEVICE_NUM=2
program main
  use openacc
  implicit none
  type mesh
    real(8), allocatable :: cells(:, :)
  end type
  real(8), allocatable :: a(:)
  type(mesh) :: m
  integer :: i, k
  allocate (a(500), m%cells(0:2, 4)); a = 1; m%cells = 2
  !$acc enter data copyin(a)
  !$acc data present(a)
  !$acc exit data delete(a) finalize
  do k = 1, 10
    !$acc parallel loop async(1)
    do i = 1, 500
      a(i) = a(i) + k
    end do
  end do
  !$acc wait(1)
  if (a(1) /= 1) error stop 'the host saw the device copy'
  call acc_update_self(a(1:499))
  if (a(500) /= 1) error stop 'too much was updated'
  !$acc update self(a(500:))
  !$acc end data
  if (any(a /= 56) .or. acc_is_present(a)) error stop 'wrong at the end'

  !$acc enter data copyin(m)
  !$acc enter data copyin(m%cells)
  !$acc kernels present(m)
  m%cells(0, :) = m%cells(1, :) + 1
  !$acc end kernels
  if (m%cells(0, 4) /= 2 .or. acc_get_device_num(acc_device_not_host) /= 2) error stop 'not on device 2'
  !$acc exit data copyout(m%cells)
  !$acc exit data delete(m)
  if (sum(m%cells) /= 28) error stop 'wrong component'
end program
