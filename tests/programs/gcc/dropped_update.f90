! GCC passes nothing for the update of a whole declared variable, and the values still arrive.
! flags: -fopenacc
! says: "GCC has dropped"
module state
  integer :: total = 0, step = 0, untouched(3) = 7
  !$acc declare create(total, step) copyin(untouched)
end module

program main
  use state
  !$acc serial
  total = untouched(2)
  !$acc end serial
  if (total /= 0) error stop 'the host saw the device copy'
  step = 2
  !$acc update self(total) device(step)
  do k = 1, 2
    if (total /= merge(7, 2, k == 1)) error stop 'wrong total'
    total = 0
    !$acc update device(total)
    !$acc serial
    total = total + step
    !$acc end serial
    !$acc update self(total)
  end do
end program
